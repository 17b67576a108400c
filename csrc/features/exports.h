#pragma once

#include "arena/arena.h"
#include "pages/page_store.h"

namespace torch_pool {

/// A live block as another process needs to know it.
struct Share {
  std::uint64_t serial = 0;
  Range block;
  Range memory;               ///< The whole pages, or the segment, under the block.
  std::string segment_token;  ///< Empty for pages.
};

struct ExportedPages {
  std::vector<SharedPage> pages;
  std::vector<Descriptor> descriptors;
};

/// Lets other processes reach a pool's blocks. Safe from any thread, without the pool's lock.
///
/// The sender keeps a shared block live until every receiver is done, and live pages never move.
class Exports {
 public:
  Exports(Arena& arena, PageStore& pages, SegmentCalls& segments)
      : arena_(arena), pages_(pages), segments_(segments) {}

  /// Whether anything was ever shared.
  [[nodiscard]] bool any() const { return shares_ > 0; }
  /// Empty unless a live block of this pool contains `address`.
  [[nodiscard]] std::optional<Share> share(Address address);
  /// Up to `count` pages of a share, from `offset` in its memory, with a descriptor for each whose
  /// index is `chosen`. Throws `Error` if the share has been freed.
  [[nodiscard]] ExportedPages pages(Address block, std::uint64_t serial, Bytes offset,
                                    std::size_t count,
                                    const std::function<bool(std::size_t)>& chosen);
  /// Ends the sharing of a region's blocks or, with no tag, of all, if each has been opened and no
  /// receiver has any of them left.
  void end_unused_shares(Tag tag);
  /// Call before a descriptor leaves the process.
  void set_holders(std::shared_ptr<PageHolders> holders) {
    pages_.supply.set_holders(std::move(holders));
  }

 private:
  [[nodiscard]] Range pages_under(const Block& block) const;
  /// Throws `Error` unless the block at `address` is still that share.
  [[nodiscard]] Block& shared_block(Address address, std::uint64_t serial) const;

  Arena& arena_;
  PageStore& pages_;
  SegmentCalls& segments_;
  std::atomic<std::uint64_t> shares_{0};
};

}  // namespace torch_pool
