#pragma once

#include <c10/cuda/CUDACachingAllocator.h>

#include "arena/snapshot.h"
#include "ledger/stats.h"
#include "pool/private_pools.h"

namespace torch_pool {

namespace caching = c10::cuda::CUDACachingAllocator;

struct SavedState final : caching::AllocatorState {
  explicit SavedState(Checkpoint checkpoint) : checkpoint(std::move(checkpoint)) {}
  Checkpoint checkpoint;
};

/// The pool's views of itself, in PyTorch's types.
c10::CachingAllocator::Stat to_torch(const Tally& tally);
c10::CachingDeviceAllocator::DeviceStats to_torch(const Stats& stats);
caching::SegmentInfo to_torch(const SegmentView& segment, c10::DeviceIndex device);
caching::TraceEntry to_torch(const Record& record, c10::DeviceIndex device);

/// PyTorch's allocator options as it parsed them, whether torch_pool honours them or not.
caching::AllocatorConfigInfo allocator_options();

/// `name` is one of PyTorch's, such as "free_requested". Throws for any other.
Action action_named(const std::string& name);

}  // namespace torch_pool
