#pragma once

#include <atomic>
#include <mutex>
#include <vector>

#include "torch/convert.h"
#include "torch/devices.h"
#include "torch/inherited_pools.h"
#include "torch/stock_gaps.h"

namespace torch_pool {

/// The stock allocator of a process that used CUDA before torch_pool was enabled. It keeps the
/// memory that it gave out, which is called inherited. Safe from any thread, and never destroyed.
class Predecessor {
 public:
  using Device = c10::DeviceIndex;
  using DeviceStats = c10::CachingDeviceAllocator::DeviceStats;

  /// Empties its cache. Throws, with the reason, if it cannot be succeeded now.
  static void prepare(caching::CUDAAllocator& stock);
  Predecessor(caching::CUDAAllocator& stock, Devices& devices);

  [[nodiscard]] InheritedPools& pools() { return pools_; }

  /// Tells the pools what is inherited, if that has changed. Call it before they allocate.
  void catch_up() {
    if (has_changed_.load(std::memory_order_relaxed)) look();
  }
  /// Whether that gave memory back to a device. It does nothing during a capture.
  bool empty_cache(c10::MempoolId_t id = kMainPool);
  /// Null unless the stream allocates to an inherited pool.
  [[nodiscard]] void* allocate_if_routed(Device device, cudaStream_t stream, std::size_t size);
  /// Whether the free bytes inside its segments are enough to be used before the pool grows.
  [[nodiscard]] bool has_gaps_for(Device device, Bytes size);
  /// Null unless the request fits into a free part of one of its segments, smaller than `below`.
  [[nodiscard]] void* allocate_in_gap(Device device, const Request& request, Bytes below);
  void record_stream(const c10::DataPtr& pointer, c10::cuda::CUDAStream stream);

  /// Of both allocators together.
  [[nodiscard]] DeviceStats stats(Device device);
  void reset_peaks(Device device);
  void add_to(caching::SnapshotInfo& info, c10::MempoolId_t id, bool include_traces);

 private:
  struct Combined {
    DeviceStats stock;  ///< At the last look.
    DeviceStats both;   ///< Only its peaks matter.
  };

  void look();
  [[nodiscard]] StockGaps& current_gaps(Device device);
  /// Needs the lock.
  DeviceStats add_up(Device device);

  caching::CUDAAllocator& stock_;
  Devices& devices_;
  InheritedPools pools_;
  std::vector<StockGaps> gaps_;  ///< Of each device.
  std::atomic<bool> has_changed_{true};
  std::mutex mutex_;
  std::vector<Combined> combined_;
};

}  // namespace torch_pool
