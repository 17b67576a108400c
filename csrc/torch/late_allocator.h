#pragma once

#include <c10/core/StorageImpl.h>

#include "torch/allocator.h"
#include "torch/predecessor.h"

namespace torch_pool {

/// PyTorch's allocator in a process that used CUDA before torch_pool was enabled. It passes each
/// call to `Allocator`, to the stock allocator that has the older memory, or to both.
///
/// There is at most one, and it is never destroyed.
class LateAllocator final : public torch::cuda::CUDAPluggableAllocator::CUDAPluggableAllocator {
 public:
  using Device = c10::DeviceIndex;
  using PoolId = c10::MempoolId_t;

  /// Replaces an allocator that is in use, which PyTorch's own function refuses to do.
  static void take_over();
  /// Has an old storage resized and freed through this allocator. It ignores any other storage.
  static void adopt(c10::StorageImpl& storage);

  // Tensors
  c10::DataPtr allocate(size_t size) override;
  [[nodiscard]] c10::DeleterFnPtr raw_deleter() const override;
  void* raw_alloc(size_t size) override;
  void* raw_alloc_with_stream(size_t size, cudaStream_t stream) override;
  void raw_delete(void* pointer) override;
  void recordStream(const c10::DataPtr& pointer, c10::cuda::CUDAStream stream) override;

  // Calls about a private pool, or an address, go to the allocator that has it.
  void createOrIncrefPool(Device device, PoolId id,
                          std::shared_ptr<caching::CUDAAllocator> allocator) override {
    owner_of(device, id).createOrIncrefPool(device, id, std::move(allocator));
  }
  void releasePool(Device device, PoolId id) override {
    owner_of(device, id).releasePool(device, id);
  }
  int getPoolUseCount(Device device, PoolId id) override {
    return owner_of(device, id).getPoolUseCount(device, id);
  }
  void setUseOnOOM(Device device, PoolId id, bool use_on_oom) override {
    owner_of(device, id).setUseOnOOM(device, id, use_on_oom);
  }
  void setNoSplit(Device device, PoolId id) override {
    owner_of(device, id).setNoSplit(device, id);
  }
  bool checkPoolLiveAllocations(Device device, PoolId id,
                                const std::unordered_set<void*>& expected) override {
    return owner_of(device, id).checkPoolLiveAllocations(device, id, expected);
  }
  std::shared_ptr<caching::AllocatorState> getCheckpointState(Device device, PoolId id) override {
    return owner_of(device, id).getCheckpointState(device, id);
  }
  caching::CheckpointDelta setCheckpointPoolState(
      Device device, std::shared_ptr<caching::AllocatorState> state) override;
  void beginAllocateToPool(Device device, PoolId id,
                           std::function<bool(cudaStream_t)> filter) override;
  void endAllocateToPool(Device device, PoolId id) override;
  caching::ShareableHandle shareIpcHandle(void* pointer) override {
    return owner_of(pointer).shareIpcHandle(pointer);
  }
  void* getBaseAllocation(void* pointer, size_t* size) override {
    return owner_of(pointer).getBaseAllocation(pointer, size);
  }

  // These go to both.
  void emptyCache(PoolId id) override;
  void enablePeerAccess(Device device, Device owner) override;
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(Device device) override {
    return predecessor_.stats(device);
  }
  void resetAccumulatedStats(Device device) override;
  void resetPeakStats(Device device) override;
  caching::SnapshotInfo snapshot(PoolId id, bool include_traces) override;
  void recordHistory(bool enabled, caching::CreateContextFn gather, size_t capacity,
                     caching::RecordContext when, bool clear,
                     const std::vector<std::string>& skipped) override;
  void attachAllocatorTraceTracker(caching::AllocatorTraceTracker tracker) override;

  // The stock allocator has no part in these.
  void init(int /*device_count*/) override {}
  bool initialized() override { return true; }
  std::string name() override { return ours_.name(); }
  double getMemoryFraction(Device device) override { return ours_.getMemoryFraction(device); }
  void setMemoryFraction(double fraction, Device device) override {
    ours_.setMemoryFraction(fraction, device);
  }
  void cacheInfo(Device device, size_t* largest) override { ours_.cacheInfo(device, largest); }
  void enable(bool value) override { ours_.enable(value); }
  [[nodiscard]] bool isEnabled() const override { return ours_.isEnabled(); }
  void attachOutOfMemoryObserver(caching::OutOfMemoryObserver observer) override {
    ours_.attachOutOfMemoryObserver(std::move(observer));
  }
  cudaError_t memcpyAsync(void* to, int to_device, const void* from, int from_device, size_t size,
                          cudaStream_t stream, bool peers) override {
    return ours_.memcpyAsync(to, to_device, from, from_device, size, stream, peers);
  }
  std::shared_ptr<void> getIpcDevPtr(std::string handle) override {
    return ours_.getIpcDevPtr(std::move(handle));
  }
  std::vector<caching::StreamSegmentSize> getExpandableSegmentSizes(Device device) override {
    return ours_.getExpandableSegmentSizes(device);
  }
  bool isHistoryEnabled() override { return ours_.isHistoryEnabled(); }
  void recordAnnotation(const std::vector<std::pair<std::string, std::string>>& fields) override {
    ours_.recordAnnotation(fields);
  }
  void pushCompileContext(std::string& context) override { ours_.pushCompileContext(context); }
  void popCompileContext() override { ours_.popCompileContext(); }
  void setUserMetadata(const std::string& metadata) override { ours_.setUserMetadata(metadata); }
  std::string getUserMetadata() override { return ours_.getUserMetadata(); }

#if TP_TORCH_AT_LEAST(12)
  void attachOomRejectionObserver(caching::OomRejectionObserver observer) override {
    ours_.attachOomRejectionObserver(std::move(observer));
  }
  std::shared_ptr<c10::GatheredContext> getContextForPointer(const void* pointer) override {
    return owner_of(pointer).getContextForPointer(pointer);
  }
#endif
#if TP_TORCH_AT_LEAST(13)
  c10::DataPtr allocateWithAddress(size_t size, void* address) override;
  void markCaptureBegin(Device device) override;
  void markCaptureEnd(Device device) override;
#endif
#if TP_TORCH_AT_LEAST(14)
  bool supportsUserMetadata() override { return true; }
  void annotateMemory(const void* pointer, const std::string& metadata) override {
    owner_of(pointer).annotateMemory(pointer, metadata);
  }
#endif

 private:
  explicit LateAllocator(caching::CUDAAllocator& stock)
      : CUDAPluggableAllocator(nullptr, nullptr), stock_(stock), predecessor_(stock, devices_) {}

  [[nodiscard]] caching::CUDAAllocator& owner_of(Device device, PoolId id);
  [[nodiscard]] caching::CUDAAllocator& owner_of(const void* pointer);
  [[nodiscard]] void* allocate_on(Device device, Stream stream, size_t size);
  void inherit_settings();

  torch_pool::Allocator& ours_ = torch_pool::Allocator::get();  // Not the base class of that name.
  Devices& devices_ = ours_.devices();
  caching::CUDAAllocator& stock_;
  Predecessor predecessor_;
};

}  // namespace torch_pool
