#pragma once

#include <chrono>

#include "arena/arena_lock.h"
#include "pages/page_store.h"

namespace torch_pool {

/// A live block as another process needs to know it.
struct Share {
  std::uint64_t serial = 0;
  Range block;
  Range memory;  ///< The whole pages, or the segment, under the block.
  std::vector<SharedPage> pages;
  std::string segment_token;  ///< Empty for pages.
};

/// A share, and when it was last sent.
struct SentShare {
  Address block{};
  std::uint64_t serial = 0;
  std::chrono::steady_clock::time_point sent_at;
};

/// The processes that shares were sent to.
class Receivers : public PageHolders {
 public:
  /// Those of `shares` that were opened since they were last sent, and are open no more.
  [[nodiscard]] virtual std::vector<SentShare> done_with(std::span<const SentShare> shares) = 0;
};

/// Lets other processes reach a pool's blocks.
///
/// The sender keeps a shared block live until every receiver is done, and live pages never move.
class Exports {
 public:
  Exports(SharedArena& arena, PageStore& pages, SegmentCalls& segments)
      : arena_(arena), pages_(pages), segments_(segments) {}

  /// Whether anything was ever shared.
  [[nodiscard]] bool any() const { return shares_ > 0; }
  /// Empty unless a live block of this pool contains `address`.
  [[nodiscard]] std::optional<Share> share(Address address);
  /// The live blocks that have been sent, each with the size that was requested.
  [[nodiscard]] std::vector<Range> shared_blocks();
  /// For a page of a share that is live.
  [[nodiscard]] Descriptor descriptor_of(const SharedPage& page) {
    return pages_.mapper.export_page_at(page.home.start);
  }
  /// Ends the sharing of those of a region's blocks, or with no tag of all blocks, that the
  /// receivers are done with.
  void end_unused_shares(Tag tag);
  /// Call before a descriptor leaves the process.
  void set_receivers(const std::shared_ptr<Receivers>& receivers);

 private:
  SharedArena& arena_;
  PageStore& pages_;
  SegmentCalls& segments_;
  std::atomic<std::uint64_t> shares_{0};
  UnderLock<std::shared_ptr<Receivers>> receivers_;
};

}  // namespace torch_pool
