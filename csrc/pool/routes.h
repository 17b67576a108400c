#pragma once

#include <functional>
#include <thread>
#include <vector>

#include "driver/driver.h"
#include "pool/capture_gate.h"
#include "pool/space.h"

namespace torch_pool {

/// Which allocations go to which private pool, and what that says about graph captures.
/// Not thread-safe.
///
/// Note [Recognising a capture]. PyTorch opens a route before every capture, but also for
/// `use_mem_pool`. A capture's filter accepts only a stream that is already capturing, so a route
/// that rejects the stream it was opened on announces a capture. A failed capture may never close
/// its route, so such a route counts as over once that stream has stopped capturing.
class Routes {
 public:
  using Filter = std::function<bool(Stream)>;

  explicit Routes(Driver& driver) : driver_(driver) {}

  [[nodiscard]] bool empty() const { return routes_.empty(); }

  /// `origin` is the current stream of the calling thread. Returns what this route asks of the
  /// gate.
  CaptureGate::State open(Space& space, Filter filter, Stream origin);
  /// Does nothing if the pool has no route.
  void close(const PoolId& id);
  /// Counts `stream` as capturing until it is seen to have stopped.
  void watch(Stream stream);

  /// The space of the newest route that wants this allocation, or null.
  [[nodiscard]] Space* find(Stream stream);

  /// What the gate should be, given what the streams are doing now.
  [[nodiscard]] CaptureGate::State assess();

 private:
  enum class Capture : std::uint8_t { none, announced, seen, over };

  struct Route {
    std::shared_ptr<Space> space;
    Filter filter;
    Stream origin{};
    std::thread::id owner;
    Capture capture = Capture::none;
  };

  /// Says yes when in doubt.
  [[nodiscard]] bool may_be_capturing(Stream stream) const;

  Driver& driver_;
  std::vector<Route> routes_;
  std::vector<Stream> watched_;
};

}  // namespace torch_pool
