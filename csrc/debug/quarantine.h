#pragma once

#include <deque>
#include <mutex>

#include "debug/tuning.h"
#include "pool/pool.h"

namespace torch_pool {

/// Keeps freed blocks from the pool for a while, so that a stale pointer finds their poison and not
/// another tensor. Safe from any thread.
class Quarantine {
 public:
  explicit Quarantine(Pool& pool) : pool_(pool) {}

  /// The oldest make way, but never the block itself.
  void add(Range block) {
    const Bytes limit =
        std::max(kDebug.least_quarantine, pool_.live_bytes() / kDebug.live_per_quarantine);
    shrink_to(surplus(limit, block.size));
    const std::scoped_lock lock(mutex_);
    blocks_.push_back(block);
    size_ += block.size;
  }

  /// True if it freed anything.
  bool shrink_to(Bytes limit) {
    std::vector<Address> oldest;
    for (const std::scoped_lock lock(mutex_); size_ > limit; blocks_.pop_front()) {
      oldest.push_back(blocks_.front().start);
      size_ -= blocks_.front().size;
    }
    for (const Address block : oldest) pool_.free(block);
    return !oldest.empty();
  }

 private:
  Pool& pool_;
  std::mutex mutex_;
  std::deque<Range> blocks_;
  Bytes size_ = 0;
};

}  // namespace torch_pool
