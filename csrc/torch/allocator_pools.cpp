// CUDA graphs and `MemPool`. Their destructors also run in forked children, where they do nothing.

#include "arena/thread_state.h"
#include "base/process.h"
#include "gate/device_gate.h"
#include "torch/allocator.h"
#include "torch/plug_in.h"

namespace torch_pool {
namespace {

std::shared_ptr<SegmentSource> source_for(const std::shared_ptr<caching::CUDAAllocator>& user) {
  if (!user) return nullptr;
  auto source = std::make_shared<SegmentSource>();
  source->allocate = [user](Bytes size) -> std::optional<Address> {
    const c10::cuda::CUDAStreamCaptureModeGuard relaxed(cudaStreamCaptureModeRelaxed);
    if (void* segment = user->raw_alloc(size)) return from_pointer<Address>(segment);
    // A failed `cudaMalloc` leaves an error that the next kernel launch would be blamed for.
    std::ignore = cudaGetLastError();
    return std::nullopt;
  };
  source->free = [user](Address segment) { user->raw_delete(to_pointer(segment)); };
  return source;
}

}  // namespace

void Allocator::createOrIncrefPool(Device device, c10::MempoolId_t id,
                                   std::shared_ptr<caching::CUDAAllocator> allocator) {
  // A pool that would get its segments from this very pool needs no allocator of its own.
  if (const auto* plugged = dynamic_cast<const CUDAPluggableAllocator*>(allocator.get())) {
    const auto* function = (plugged->*&Allocator::alloc_fn_).target<decltype(&torch_pool_malloc)>();
    if (function != nullptr && *function == &torch_pool_malloc) allocator.reset();
  }
  devices_.pool(device).private_pools().retain(id, source_for(allocator));
}

void Allocator::releasePool(Device device, c10::MempoolId_t id) {
  if (in_forked_child()) return;
  devices_.pool(device).private_pools().release(id);
}

// A `MemPool`'s destructor insists that it is the last user.
int Allocator::getPoolUseCount(Device device, c10::MempoolId_t id) {
  if (in_forked_child()) return 1;
  return devices_.pool(device).private_pools().references(id);
}

void Allocator::setUseOnOOM(Device device, c10::MempoolId_t id, bool use_on_oom) {
  if (in_forked_child()) return;
  devices_.pool(device).private_pools().set_serves_on_oom(id, use_on_oom);
}

void Allocator::setNoSplit(Device device, c10::MempoolId_t id) {
  devices_.pool(device).private_pools().set_whole_segments(id);
}

void Allocator::beginAllocateToPool(Device device, c10::MempoolId_t id,
                                    std::function<bool(cudaStream_t)> filter) {
  libraries_.before_capture();
  DeviceGate::before_capture({c10::kCUDA, device});
  devices_.pool(device).private_pools().begin_route(
      id, on_streams(filter), devices_.current_stream(device), this_thread.region);
}

void Allocator::endAllocateToPool(Device device, c10::MempoolId_t id) {
  if (in_forked_child()) return;
  devices_.pool(device).end_route(id, devices_.stream_if_started(device));
}

bool Allocator::checkPoolLiveAllocations(Device device, c10::MempoolId_t id,
                                         const std::unordered_set<void*>& expected) {
  const std::vector<Address> live = devices_.pool(device).private_pools().live_addresses(id);
  return live.size() == expected.size() && std::ranges::all_of(live, [&](Address address) {
           return expected.contains(to_pointer(address));
         });
}

std::shared_ptr<caching::AllocatorState> Allocator::getCheckpointState(Device device,
                                                                       c10::MempoolId_t id) {
  return std::make_shared<SavedState>(
      devices_.pool(device).private_pools().checkpoint(id, {devices_.current_stream(device)}));
}

caching::CheckpointDelta Allocator::setCheckpointPoolState(
    Device device, std::shared_ptr<caching::AllocatorState> state) {
  const auto saved = std::dynamic_pointer_cast<SavedState>(state);
  TORCH_CHECK(saved, "this checkpoint was not made by torch_pool");
  const std::unique_ptr<Origin> origin = recorder_.origin(Recorder::Detail::STATE);
  const Restored restored = devices_.pool(device).private_pools().restore(
      saved->checkpoint, {devices_.current_stream(device), origin.get()});
  caching::CheckpointDelta delta;
  for (const Address address : restored.freed) {
    delta.ptrs_freed.push_back(to_pointer(address));
    if (DebugAllocator* debugger = debugger_of(devices_.pool(device))) debugger->forget(address);
  }
  for (const Address address : restored.allocated) {
    delta.dataptrs_allocd.push_back(own(to_pointer(address), device));
  }
  return delta;
}

#if TP_TORCH_AT_LEAST(13)
void Allocator::markCaptureBegin(Device device) {
  devices_.pool(device).private_pools().note_capture(devices_.current_stream(device));
}

void Allocator::markCaptureEnd(Device device) {
  if (in_forked_child()) return;
  devices_.pool(device).private_pools().note_capture(devices_.current_stream(device));
}
#endif

}  // namespace torch_pool
