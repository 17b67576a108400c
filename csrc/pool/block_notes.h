#pragma once

#include <vector>

#include "driver/driver.h"
#include "heap/block.h"
#include "pool/history.h"

namespace torch_pool {

/// A stream besides its own that uses a block. It may belong to another device.
struct Use {
  Driver* driver = nullptr;
  Stream stream{};
  bool captured = false;  ///< The use is part of a graph, and not work that was really queued.

  bool operator==(const Use&) const = default;
};

/// What the pool knows about the few blocks that are more than an address and a size.
struct BlockNotes final : Attachment {
  std::vector<Use> uses;
  std::shared_ptr<void> stack;
  std::uint64_t share = 0;  ///< Tells this allocation from later ones at the same address.
};

inline const BlockNotes* find_notes(const Block& block) {
  return static_cast<const BlockNotes*>(block.attachment.get());
}

inline BlockNotes& notes_of(Block& block) {
  if (!block.attachment) block.attachment = std::make_unique<BlockNotes>();
  return static_cast<BlockNotes&>(*block.attachment);
}

inline bool is_shared(const Block& block) {
  return block.attachment && find_notes(block)->share != 0;
}

inline std::shared_ptr<void> stack_of(const Block& block) {
  return block.attachment ? find_notes(block)->stack : nullptr;
}

}  // namespace torch_pool
