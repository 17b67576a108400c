#include "pool/routes.h"

#include <ranges>

#include "base/errors.h"

namespace torch_pool {

CaptureGate::State Routes::open(Space& space, Filter filter, Stream origin) {
  const bool captures = !filter(origin) || may_be_capturing(origin);
  std::erase_if(routes_, [&](const Route& route) {
    return route.space.get() == &space && route.capture == Capture::over;
  });
  routes_.push_back({space.shared_from_this(), std::move(filter), origin,
                     std::this_thread::get_id(), captures ? Capture::announced : Capture::none});
  return captures ? CaptureGate::State::capturing : CaptureGate::State::routed;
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
  // A conditional node closes its graph's route and opens another in the middle of the capture.
  if (chosen->capture != Capture::none) watch(chosen->origin);
  routes_.erase(chosen);
}

void Routes::watch(Stream stream) {
  if (std::ranges::find(watched_, stream) == watched_.end()) watched_.push_back(stream);
}

Space* Routes::find(Stream stream) {
  for (Route& route : std::views::reverse(routes_)) {
    if (!route.filter(stream)) continue;
    if (route.capture != Capture::none) route.capture = Capture::seen;
    return route.space.get();
  }
  return nullptr;
}

CaptureGate::State Routes::assess() {
  using State = CaptureGate::State;
  std::erase_if(watched_, [&](Stream stream) { return !may_be_capturing(stream); });
  State state = watched_.empty() ? State::open : State::capturing;
  for (Route& route : routes_) {
    if (route.capture == Capture::none) {
      state = std::max(state, State::routed);
    } else if (route.capture != Capture::over) {
      // Only the owner can tell a capture that is over from one that has not begun.
      attempt([&] {
        if (driver_.is_capturing(route.origin)) {
          route.capture = Capture::seen;
        } else if (route.capture == Capture::seen || route.owner == std::this_thread::get_id()) {
          route.capture = Capture::over;
        }
      });
      if (route.capture != Capture::over) state = State::capturing;
    }
  }
  return state;
}

bool Routes::may_be_capturing(Stream stream) const {
  bool capturing = true;
  attempt([&] { capturing = driver_.is_capturing(stream); });
  return capturing;
}

}  // namespace torch_pool
