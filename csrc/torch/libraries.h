#pragma once

#include <c10/core/AllocatorConfig.h>

#include "arena/request.h"
#include "torch/cuda_host.h"

namespace torch_pool {

/// Gives other libraries plain memory when they ask for it as they would of the stock allocator.
///
/// They learn that memory is mapped from PyTorch's `expandable_segments` option, and switch that
/// off around memory that they will export. Others stand in for `cudaMalloc`, and expect it to be
/// called for a `MemPool`.
class Libraries {
 public:
  /// Call when the allocator is installed.
  void start() {
    usual_ = cuda_malloc_is_hooked() ? PlainFor::private_pools : PlainFor::nothing;
    tell(true);
  }

  /// Sets PyTorch's option, and leaves its others as they are.
  static void tell(bool memory_is_mapped) {
    const std::string others = c10::CachingAllocator::getAllocatorSettings();
    c10::CachingAllocator::setAllocatorSettings(with_option(others, memory_is_mapped));
  }

  [[nodiscard]] PlainFor plain_for() const {
    return c10::CachingAllocator::AcceleratorAllocatorConfig::use_expandable_segments()
               ? usual_
               : PlainFor::all_but_regions;
  }

 private:
  static std::string with_option(const std::string& options, bool on);

  PlainFor usual_ = PlainFor::nothing;
};

}  // namespace torch_pool
