#include "torch/inherited_pools.h"

#include <ranges>

namespace torch_pool {
namespace {

/// PyTorch counts its pools up from one, in one half of the id or the other.
constexpr c10::CaptureId_t kFirstStandIn = c10::CaptureId_t{1} << 62U;

}  // namespace

bool InheritedPools::has(Device device, c10::MempoolId_t id) const {
  try {
    std::ignore = stock_.getPoolUseCount(device, id);
    return true;
  } catch (const c10::Error&) {
    return false;
  }
}

void InheritedPools::note_begin(Device device, c10::MempoolId_t id, const Filter& filter) {
  const Route route{device, id, filter, has(device, id), {kFirstStandIn + stand_ins_++, 0}};
  if (route.is_inherited) {
    devices_.pool(device).private_pools().begin_route(route.stand_in, on_streams(filter),
                                                      devices_.current_stream(device), nullptr);
  } else {
    stock_.beginAllocateToPool(device, route.stand_in, [](cudaStream_t /*any*/) { return false; });
  }
  const std::scoped_lock lock(mutex_);
  routes_.push_back(route);
  open_routes_ = routes_.size();
}

void InheritedPools::note_end(Device device, c10::MempoolId_t id) {
  std::unique_lock lock(mutex_);
  const auto found = std::ranges::find_if(
      routes_, [&](const Route& route) { return route.device == device && route.id == id; });
  if (found == routes_.end()) return;  // It began before torch_pool was enabled.
  const Route route = std::move(*found);
  routes_.erase(found);
  open_routes_ = routes_.size();
  lock.unlock();
  if (route.is_inherited) {
    devices_.pool(device).end_route(route.stand_in, devices_.stream_if_started(device));
    devices_.pool(device).private_pools().release(route.stand_in);
  } else {
    stock_.endAllocateToPool(device, route.stand_in);
    stock_.releasePool(device, route.stand_in);
  }
}

std::optional<bool> InheritedPools::newest_route_is_inherited(Device device, cudaStream_t stream) {
  if (!has_open_route()) return std::nullopt;
  const std::scoped_lock lock(mutex_);
  for (const Route& route : std::views::reverse(routes_)) {
    if (route.device == device && route.filter(stream)) return route.is_inherited;
  }
  return std::nullopt;
}

}  // namespace torch_pool
