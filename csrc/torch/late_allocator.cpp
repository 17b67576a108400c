#include "torch/late_allocator.h"

#include <c10/cuda/CUDAGuard.h>

#include "base/process.h"
#include "gate/device_gate.h"
#include "torch/plug_in.h"

namespace torch_pool {
namespace {

std::atomic<LateAllocator*> late_allocator{nullptr};

void delete_late_pointer(void* pointer) { late_allocator.load()->raw_delete(pointer); }

c10::DataPtr own_late(void* pointer, c10::DeviceIndex device) {
  return {pointer, pointer, delete_late_pointer, {c10::kCUDA, device}};
}

}  // namespace

void LateAllocator::take_over() {
  // A tensor at the start of such a segment would have the address of one of the pool's blocks.
  TORCH_CHECK(!is_plugged_in(),
              "torch_pool cannot be enabled while memory from torch_pool_malloc is in use. Call "
              "torch_pool.enable() before making that allocator.");
  caching::CUDAAllocator& stock = *caching::get();
  Predecessor::prepare(stock);
  torch_pool::Allocator::get().devices().open();
  auto* const late = new LateAllocator(stock);
  late_allocator = late;
  late->devices_.set_release_inherited(
      [] { return late_allocator.load()->predecessor_.empty_cache(); });
  late->inherit_settings();
  caching::allocator = late;
}

void LateAllocator::inherit_settings() {
  enable(stock_.isEnabled());
  std::vector<Device> started;
  for (const Pool* pool : devices_.pools()) {
    if (c10::cuda::hasPrimaryContext(device_of(*pool))) started.push_back(device_of(*pool));
  }
  for (const Device device : started) {
    const c10::cuda::CUDAGuard guard(device);
    if (const double fraction = stock_.getMemoryFraction(device); fraction < 1) {
      setMemoryFraction(fraction, device);
    }
    // PyTorch asks for access to a peer only once, and may have done so already.
    for (const Device owner : started) {
      int can_access = 0;
      if (owner != device) C10_CUDA_CHECK(cudaDeviceCanAccessPeer(&can_access, device, owner));
      if (can_access != 0) enablePeerAccess(device, owner);
    }
  }
}

void LateAllocator::adopt(c10::StorageImpl& storage) {
  LateAllocator* late = late_allocator;
  if (late == nullptr || storage.allocator() != &late->stock_) return;
  storage.set_allocator(late);
  std::ignore = storage._mutable_data_ptr_no_checks().compare_exchange_deleter(
      late->stock_.raw_deleter(), delete_late_pointer);
}

// The free parts of the stock allocator's segments count against the budget, and cannot go back to
// the device. So they are used as the stock allocator would have: where they are the best fit.
void* LateAllocator::allocate_on(Device device, Stream stream, size_t size) {
  if (size == 0) return nullptr;
  predecessor_.catch_up();
  if (void* routed = predecessor_.allocate_if_routed(device, handle_of(stream), size))
    return routed;
  const Request request = ours_.request_for(stream, size);
  if (ours_.may_use_stock_gaps() && predecessor_.has_gaps_for(device, size)) {
    const Bytes rival = devices_.pool(device).size_of_hit(request);
    if (void* in_gap = predecessor_.allocate_in_gap(device, request, rival)) return in_gap;
  }
  try {
    return ours_.serve(device, stream, size);
  } catch (const OutOfMemory& error) {
    if (void* in_gap = predecessor_.allocate_in_gap(device, request, kUnlimited)) return in_gap;
    ours_.raise(error);
  }
}

c10::DataPtr LateAllocator::allocate(size_t size) {
  const Device device = devices_.current();
  return own_late(allocate_on(device, devices_.current_stream(device), size), device);
}

c10::DeleterFnPtr LateAllocator::raw_deleter() const { return delete_late_pointer; }

void* LateAllocator::raw_alloc(size_t size) {
  const Device device = devices_.current();
  return allocate_on(device, devices_.current_stream(device), size);
}

void* LateAllocator::raw_alloc_with_stream(size_t size, cudaStream_t stream) {
  const Device device = devices_.current();
  return allocate_on(device, devices_.stream_named(device, stream), size);
}

void LateAllocator::raw_delete(void* pointer) {
  if (!ours_.try_delete(pointer)) stock_.raw_delete(pointer);
}

void LateAllocator::recordStream(const c10::DataPtr& pointer, c10::cuda::CUDAStream stream) {
  if (pointer.get() == nullptr || !pointer.device().is_cuda()) return;
  if (pointer.get_deleter() != delete_late_pointer) {
    stock_.recordStream(pointer, stream);
    ours_.recordStream(pointer, stream);
  } else if (!ours_.try_record_stream(pointer, stream)) {
    predecessor_.record_stream(pointer, stream);
  }
}

// In a forked child, only our allocator knows to do nothing.
caching::CUDAAllocator& LateAllocator::owner_of(Device device, PoolId id) {
  return !in_forked_child() && predecessor_.pools().has(device, id) ? stock_ : ours_;
}

caching::CUDAAllocator& LateAllocator::owner_of(const void* pointer) {
  const auto owns = [&](Pool* pool) { return pool->owns(from_pointer<Address>(pointer)); };
  return std::ranges::any_of(devices_.pools(), owns) ? ours_ : stock_;
}

caching::CheckpointDelta LateAllocator::setCheckpointPoolState(
    Device device, std::shared_ptr<caching::AllocatorState> state) {
  caching::CUDAAllocator& owner = std::dynamic_pointer_cast<SavedState>(state) ? ours_ : stock_;
  caching::CheckpointDelta delta = owner.setCheckpointPoolState(device, std::move(state));
  for (c10::DataPtr& made : delta.dataptrs_allocd) made = own_late(made.release_context(), device);
  return delta;
}

void LateAllocator::beginAllocateToPool(Device device, PoolId id,
                                        std::function<bool(cudaStream_t)> filter) {
  ours_.libraries().before_capture();
  DeviceGate::before_capture({c10::kCUDA, device});
  owner_of(device, id).beginAllocateToPool(device, id, filter);
  predecessor_.pools().note_begin(device, id, filter);
}

void LateAllocator::endAllocateToPool(Device device, PoolId id) {
  if (in_forked_child()) return;
  owner_of(device, id).endAllocateToPool(device, id);
  predecessor_.pools().note_end(device, id);
}

void LateAllocator::emptyCache(PoolId id) {
  if (in_forked_child()) return;
  ours_.emptyCache(id);
  predecessor_.empty_cache(id);
}

void LateAllocator::enablePeerAccess(Device device, Device owner) {
  ours_.enablePeerAccess(device, owner);
  stock_.enablePeerAccess(device, owner);
}

void LateAllocator::resetAccumulatedStats(Device device) {
  ours_.resetAccumulatedStats(device);
  stock_.resetAccumulatedStats(device);
}

void LateAllocator::resetPeakStats(Device device) {
  ours_.resetPeakStats(device);
  predecessor_.reset_peaks(device);
}

caching::SnapshotInfo LateAllocator::snapshot(PoolId id, bool include_traces) {
  caching::SnapshotInfo info = ours_.snapshot(id, include_traces);
  predecessor_.add_to(info, id, include_traces);
  return info;
}

void LateAllocator::recordHistory(bool enabled, caching::CreateContextFn gather, size_t capacity,
                                  caching::RecordContext when, bool clear,
                                  const std::vector<std::string>& skipped) {
  ours_.recordHistory(enabled, gather, capacity, when, clear, skipped);
  stock_.recordHistory(enabled, gather, capacity, when, clear, skipped);
}

void LateAllocator::attachAllocatorTraceTracker(caching::AllocatorTraceTracker tracker) {
  ours_.attachAllocatorTraceTracker(tracker);
  stock_.attachAllocatorTraceTracker(std::move(tracker));
}

#if TP_TORCH_AT_LEAST(13)
c10::DataPtr LateAllocator::allocateWithAddress(size_t size, void* address) {
  const Device device = devices_.current();
  cudaStream_t stream = handle_of(devices_.current_stream(device));
  caching::CUDAAllocator& owner =
      size > 0 && predecessor_.pools().routes_to_stock(device, stream) ? stock_ : ours_;
  return own_late(owner.allocateWithAddress(size, address).release_context(), device);
}

void LateAllocator::markCaptureBegin(Device device) {
  stock_.markCaptureBegin(device);
  ours_.markCaptureBegin(device);
}

void LateAllocator::markCaptureEnd(Device device) {
  if (in_forked_child()) return;
  stock_.markCaptureEnd(device);
  ours_.markCaptureEnd(device);
}
#endif

}  // namespace torch_pool
