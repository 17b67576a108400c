#pragma once

#include <chrono>
#include <vector>

#include "heap/block.h"
#include "ledger/history.h"
#include "order/pending_frees.h"

namespace torch_pool {

struct Loan;

/// What the pool knows about the few blocks that are more than an address and a size.
struct BlockNotes final : Attachment {
  std::vector<Use> uses;
  std::shared_ptr<void> stack;
  Loan* loan = nullptr;
  std::uint64_t share = 0;  ///< Tells this allocation from later ones at the same address.
  std::chrono::steady_clock::time_point sent_at;  ///< When it was last shared.
  std::uint64_t ticket = 0;  ///< Unless it is zero, offloading hears of the block's free by it.
  bool is_demoted = false;   ///< At some time, if not now. See Note [Demoted pages].
};

inline const BlockNotes* find_notes(const Block& block) {
  return static_cast<const BlockNotes*>(block.attachment.get());
}

inline BlockNotes& notes_of(Block& block) {
  if (!block.attachment) block.attachment = std::make_unique<BlockNotes>();
  return static_cast<BlockNotes&>(*block.attachment);
}

inline bool has_uses(const Block& block) {
  return block.attachment && !find_notes(block)->uses.empty();
}

inline void add_use(Block& block, const Use& use) {
  std::vector<Use>& uses = notes_of(block).uses;
  if (std::ranges::count(uses, use) == 0) uses.push_back(use);
}

inline Loan* loan_of(const Block& block) {
  return block.attachment ? find_notes(block)->loan : nullptr;
}

inline bool is_shared(const Block& block) {
  return block.attachment && find_notes(block)->share != 0;
}

inline std::shared_ptr<void> stack_of(const Block& block) {
  return block.attachment ? find_notes(block)->stack : nullptr;
}

}  // namespace torch_pool
