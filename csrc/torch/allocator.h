#pragma once

#include <torch/csrc/cuda/CUDAPluggableAllocator.h>

#include "gate/release.h"
#include "share/imports.h"
#include "share/offers.h"
#include "torch/devices.h"
#include "torch/libraries.h"
#include "torch/recorder.h"
#include "torch/uncached.h"

namespace torch_pool {

/// Turns PyTorch's calls into the pools'. It has no policy of its own.
///
/// There is one, and it is never destroyed, so tensors may be freed while the process exits. The
/// methods are defined in `allocator*.cpp`, one file for each heading below.
class Allocator final : public torch::cuda::CUDAPluggableAllocator::CUDAPluggableAllocator {
 public:
  using Device = c10::DeviceIndex;

  /// Touches no CUDA state.
  [[nodiscard]] static Allocator& get();
  [[nodiscard]] Devices& devices() { return devices_; }
  [[nodiscard]] Libraries& libraries() { return libraries_; }
  /// Changes the settings of every device.
  void configure(const Configurator::Change& change);

  /// Call first, while PyTorch's allocator is still in place.
  void note_stock();
  /// Call last, once PyTorch calls this allocator, or one that wraps it.
  void finish_install();
  /// Each report of an allocation to PyTorch's stream sanitizer is a call into Python.
  static void stop_telling_sanitizer();

  // The steps of the calls below, for `LateAllocator`, which shares the work with another
  // allocator.

  /// False in the debugging modes, which must make each new tensor themselves.
  [[nodiscard]] bool may_use_stock_gaps() const {
    return !uncached_.is_on() && !DeviceGate::is_debugging();
  }
  /// What the calling thread asks of a pool for a new tensor.
  [[nodiscard]] Request request_for(Stream stream, size_t size) const;
  /// Throws the pool's `OutOfMemory`, which `raise` turns into PyTorch's error.
  [[nodiscard]] void* serve(Device device, Stream stream, size_t size);
  [[noreturn]] void raise(const OutOfMemory& error);
  /// These two return false if this allocator did not make the pointer.
  [[nodiscard]] bool try_delete(void* pointer);
  bool try_record_stream(const c10::DataPtr& pointer, c10::cuda::CUDAStream stream);

  // Tensors: allocator.cpp
  void init(int device_count) override;
  bool initialized() override { return devices_.is_open(); }
  std::string name() override { return "torch_pool"; }
  c10::DataPtr allocate(size_t size) override;
  [[nodiscard]] c10::DeleterFnPtr raw_deleter() const override;
  void* raw_alloc(size_t size) override;
  void* raw_alloc_with_stream(size_t size, cudaStream_t stream) override;
  void raw_delete(void* pointer) override;
  void recordStream(const c10::DataPtr& pointer, c10::cuda::CUDAStream stream) override;
  void emptyCache(c10::MempoolId_t id) override;
  double getMemoryFraction(Device device) override;
  void setMemoryFraction(double fraction, Device device) override;
  void cacheInfo(Device device, size_t* largest) override;
  void enable(bool value) override { uncached_.choose(!value); }
  [[nodiscard]] bool isEnabled() const override { return !uncached_.is_chosen(); }
  void attachOutOfMemoryObserver(caching::OutOfMemoryObserver observer) override;
#if TP_TORCH_AT_LEAST(12)
  void attachOomRejectionObserver(caching::OomRejectionObserver observer) override;
#endif
#if TP_TORCH_AT_LEAST(13)
  c10::DataPtr allocateWithAddress(size_t size, void* address) override;
#endif

  // Graphs and private pools: allocator_pools.cpp
  void createOrIncrefPool(Device device, c10::MempoolId_t id,
                          std::shared_ptr<caching::CUDAAllocator> allocator) override;
  void releasePool(Device device, c10::MempoolId_t id) override;
  int getPoolUseCount(Device device, c10::MempoolId_t id) override;
  void setUseOnOOM(Device device, c10::MempoolId_t id, bool use_on_oom) override;
  void setNoSplit(Device device, c10::MempoolId_t id) override;
  void beginAllocateToPool(Device device, c10::MempoolId_t id,
                           std::function<bool(cudaStream_t)> filter) override;
  void endAllocateToPool(Device device, c10::MempoolId_t id) override;
  bool checkPoolLiveAllocations(Device device, c10::MempoolId_t id,
                                const std::unordered_set<void*>& expected) override;
  std::shared_ptr<caching::AllocatorState> getCheckpointState(Device device,
                                                              c10::MempoolId_t id) override;
  caching::CheckpointDelta setCheckpointPoolState(
      Device device, std::shared_ptr<caching::AllocatorState> state) override;
#if TP_TORCH_AT_LEAST(13)
  void markCaptureBegin(Device device) override;
  void markCaptureEnd(Device device) override;
#endif

  // Other devices and processes: allocator_sharing.cpp
  /// Call before any tensor is shared.
  void set_share_runtime(ShareRuntime host) { share_runtime_ = std::move(host); }
  void enablePeerAccess(Device device, Device owner) override;
  cudaError_t memcpyAsync(void* to, int to_device, const void* from, int from_device, size_t size,
                          cudaStream_t stream, bool peers) override;
  caching::ShareableHandle shareIpcHandle(void* pointer) override;
  std::shared_ptr<void> getIpcDevPtr(std::string handle) override;

  // Statistics and debugging: allocator_inspect.cpp
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(Device device) override;
  void resetAccumulatedStats(Device device) override;
  void resetPeakStats(Device device) override;
  void* getBaseAllocation(void* pointer, size_t* size) override;
  std::vector<caching::StreamSegmentSize> getExpandableSegmentSizes(Device device) override;
  caching::SnapshotInfo snapshot(c10::MempoolId_t id, bool include_traces) override;
  bool isHistoryEnabled() override { return recorder_.is_enabled(); }
  void recordHistory(bool enabled, caching::CreateContextFn gather, size_t capacity,
                     caching::RecordContext when, bool clear,
                     const std::vector<std::string>& skipped) override;
  void attachAllocatorTraceTracker(caching::AllocatorTraceTracker tracker) override;
  void recordAnnotation(const std::vector<std::pair<std::string, std::string>>& fields) override;
  void pushCompileContext(std::string& context) override;
  void popCompileContext() override;
  void setUserMetadata(const std::string& metadata) override;
  std::string getUserMetadata() override { return Recorder::labels().metadata; }
#if TP_TORCH_AT_LEAST(12)
  std::shared_ptr<c10::GatheredContext> getContextForPointer(const void* pointer) override;
#endif
#if TP_TORCH_AT_LEAST(14)
  bool supportsUserMetadata() override { return true; }
  void annotateMemory(const void* pointer, const std::string& metadata) override;
#endif

 private:
  Allocator();

  [[nodiscard]] void* allocate_on(Device device, Stream stream, size_t size);
  [[nodiscard]] static c10::DataPtr own(void* pointer, Device device);

  Devices devices_;
  Libraries libraries_;
  Recorder recorder_;
  Uncached uncached_;
  ShareRuntime share_runtime_;
  Imports imports_{share_runtime_};
  Offers offers_{share_runtime_};
  caching::CUDAAllocator* stock_ = nullptr;  ///< In use or not. Null if another one was in place.
  std::mutex mutex_;                         ///< For the members below.
  std::vector<caching::OutOfMemoryObserver> observers_;
  std::vector<caching::OutOfMemoryObserver> rejection_observers_;
};

}  // namespace torch_pool
