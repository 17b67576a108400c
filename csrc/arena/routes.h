#pragma once

#include <atomic>
#include <functional>
#include <thread>
#include <vector>

#include "arena/space.h"
#include "order/captures.h"

namespace torch_pool {

/// Which allocations go to which private pool. Not thread-safe.
class Routes {
 public:
  using Filter = std::function<bool(Stream)>;
  using Capture = std::shared_ptr<Captures::Capture>;

  explicit Routes(Captures& captures) : captures_(captures) {}

  [[nodiscard]] bool empty() const { return routes_.empty(); }
  /// Whether any leads to a pool that belongs to a region. Safe from any thread.
  [[nodiscard]] bool any_into_region() const {
    return into_region_.load(std::memory_order_relaxed);
  }

  /// `capture` is null unless the route serves one.
  void open(Space& space, Filter filter, Capture capture);
  /// Does nothing if the pool has no route.
  void close(const PoolId& id);

  /// The space of the newest route that wants this allocation, or null.
  [[nodiscard]] Space* find(Stream stream);

 private:
  struct Route {
    std::shared_ptr<Space> space;
    Filter filter;
    Capture capture;
    std::thread::id owner;
  };

  void note_regions();

  std::vector<Route> routes_;
  std::atomic<bool> into_region_{false};
  Captures& captures_;
};

}  // namespace torch_pool
