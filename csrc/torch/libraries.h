#pragma once

#include <c10/core/AllocatorConfig.h>

#include <mutex>

#include "arena/request.h"

namespace torch_pool {

/// Gives other libraries plain memory when they ask for it as they would of the stock allocator.
///
/// They learn that memory is mapped from PyTorch's `expandable_segments` option, and switch that
/// off around memory that they will export. Others are preloaded to stand in for `cudaMalloc`, and
/// expect it to be called for a `MemPool`.
class Libraries {
 public:
  /// Call when the allocator is installed.
  void start();
  /// Sets PyTorch's option, and leaves its others as they are.
  void tell(bool memory_is_mapped);
  /// The text of PyTorch's options, without what `tell` has added.
  [[nodiscard]] std::string options_as_given();

  /// For the calling thread's next allocation.
  [[nodiscard]] PlainFor plain_for() const {
    const bool is_off =
        !c10::CachingAllocator::AcceleratorAllocatorConfig::use_expandable_segments();
    return is_off || (saver_is_tracking_ != nullptr && saver_is_tracking_())
               ? PlainFor::all_but_regions
               : usual_;
  }

 private:
  PlainFor usual_ = PlainFor::nothing;
  /// From torch_memory_saver, if that is loaded: whether it wants this thread's allocations.
  bool (*saver_is_tracking_)() = nullptr;
  std::mutex mutex_;
  std::string given_;
  std::string told_;
};

}  // namespace torch_pool
