#pragma once

#include <atomic>
#include <functional>
#include <mutex>
#include <vector>

#include "torch/convert.h"
#include "torch/devices.h"

namespace torch_pool {

/// The graphs' pools and `MemPool`s that the stock allocator made before torch_pool was enabled.
/// They stay with it, and so does what is allocated to them later. Safe from any thread.
///
/// Both allocators must put off some work during a capture, whichever has the graph's pool. So the
/// other one is given a route too, into a stand-in pool to which nothing is ever allocated.
class InheritedPools {
 public:
  using Device = c10::DeviceIndex;
  using Filter = std::function<bool(cudaStream_t)>;

  InheritedPools(caching::CUDAAllocator& stock, Devices& devices)
      : stock_(stock), devices_(devices) {}

  [[nodiscard]] bool has(Device device, c10::MempoolId_t id) const;
  /// Call these for every route, after the allocator that has its pool.
  void note_begin(Device device, c10::MempoolId_t id, const Filter& filter);
  void note_end(Device device, c10::MempoolId_t id);

  [[nodiscard]] bool has_open_route() const { return open_routes_ > 0; }
  /// Whether the stream allocates to a private pool, and whether that pool is an inherited one.
  [[nodiscard]] bool is_routed(Device device, cudaStream_t stream) {
    return newest_route_is_inherited(device, stream).has_value();
  }
  [[nodiscard]] bool routes_to_stock(Device device, cudaStream_t stream) {
    return newest_route_is_inherited(device, stream).value_or(false);
  }

 private:
  struct Route {
    Device device = 0;
    c10::MempoolId_t id;
    Filter filter;
    bool is_inherited = false;
    c10::MempoolId_t stand_in;
  };

  /// Empty if no route takes the stream's allocations.
  [[nodiscard]] std::optional<bool> newest_route_is_inherited(Device device, cudaStream_t stream);

  caching::CUDAAllocator& stock_;
  Devices& devices_;
  std::atomic<std::size_t> open_routes_{0};
  std::atomic<c10::CaptureId_t> stand_ins_{0};
  std::mutex mutex_;
  std::vector<Route> routes_;  ///< Oldest first.
};

}  // namespace torch_pool
