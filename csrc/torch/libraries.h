#pragma once

#include <c10/core/AllocatorConfig.h>

#include <atomic>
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
  /// For the rest of the process, because a library takes it for granted that memory is plain.
  void use_plain_outside_regions() { usual_ = PlainFor::all_but_regions; }
  /// NCCL decides at its first captured collective whether to register buffers, and the job may
  /// have set the variable for that at any time. See `torch_pool/_core/nccl.py`.
  void before_capture() const;
  /// The text of PyTorch's options, without what `tell` has added.
  [[nodiscard]] std::string options_as_given();

  /// For the calling thread's next allocation.
  [[nodiscard]] PlainFor plain_for() const {
    const bool is_off =
        !c10::CachingAllocator::AcceleratorAllocatorConfig::use_expandable_segments();
    return is_off || (saver_is_tracking_ != nullptr && saver_is_tracking_())
               ? PlainFor::all_but_regions
               : usual_.load(std::memory_order_relaxed);
  }

 private:
  std::atomic<PlainFor> usual_{PlainFor::nothing};
  std::atomic<bool> memory_is_mapped_{false};
  /// From torch_memory_saver, if that is loaded: whether it wants this thread's allocations.
  bool (*saver_is_tracking_)() = nullptr;
  std::mutex mutex_;
  std::string given_;
  std::string told_;
};

}  // namespace torch_pool
