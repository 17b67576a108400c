#include "arena/routes.h"

#include <ranges>

namespace torch_pool {

void Routes::open(Space& space, Filter filter, Capture capture) {
  // A capture that failed may have left its route open.
  std::erase_if(routes_, [&](const Route& route) {
    return route.space.get() == &space && route.capture &&
           route.capture->phase == Captures::Phase::over;
  });
  routes_.push_back({space.shared_from_this(), std::move(filter), std::move(capture),
                     std::this_thread::get_id()});
  note_regions();
}

void Routes::close(const PoolId& id) {
  // Several threads may use one pool. Each closes its own route, or else the newest.
  auto chosen = routes_.end();
  const std::thread::id self = std::this_thread::get_id();
  for (auto route = routes_.begin(); route != routes_.end(); ++route) {
    if (route->space->id != id) continue;
    if (chosen == routes_.end() || route->owner == self || chosen->owner != self) chosen = route;
  }
  if (chosen == routes_.end()) return;
  // A conditional node closes its graph's route and opens another in the middle of the capture. So
  // the capture counts as under way until its stream is seen to have stopped.
  if (chosen->capture && chosen->capture->phase != Captures::Phase::over) {
    captures_.confirm(chosen->capture);
  }
  routes_.erase(chosen);
  note_regions();
}

Space* Routes::find(Stream stream) {
  for (Route& route : std::views::reverse(routes_)) {
    if (!route.filter(stream)) continue;
    if (route.capture) captures_.confirm(route.capture);
    return route.space.get();
  }
  return nullptr;
}

void Routes::note_regions() {
  into_region_ =
      std::ranges::any_of(routes_, [](const Route& r) { return r.space->tag != nullptr; });
}

}  // namespace torch_pool
