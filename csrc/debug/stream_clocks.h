#pragma once

#include <map>
#include <mutex>
#include <unordered_map>
#include <vector>

#include "base/units.h"

namespace torch_pool {

/// What the program's own waits say about the order of its streams, on all devices. Safe from any
/// thread.
///
/// It never asks a device what has finished, so its answers do not depend on timing. Each stream
/// has a vector clock: for every stream, how many of its uses come before this one's next work.
class StreamClocks {
 public:
  struct Queue {
    int device = 0;
    Stream stream{};

    auto operator<=>(const Queue&) const = default;
  };
  /// Some work on a stream. Among those of one stream, a later one has a higher count.
  struct Moment {
    std::size_t lane = 0;  ///< Stands for the stream.
    std::uint64_t count = 0;
  };
  using EventId = std::uintptr_t;

  /// Notes new work on a stream.
  [[nodiscard]] Moment tick(Queue queue);
  /// Whether the next work on `queue` is sure to begin after `moment` has ended.
  [[nodiscard]] bool comes_before(Moment moment, Queue queue);

  void record(EventId event, Queue queue);
  void forget(EventId event);
  void stream_waits(Queue queue, EventId event);
  void host_waits_for_event(EventId event);
  void host_waits_for_stream(Queue queue);
  void host_waits_for_device(int device);

 private:
  using Clock = std::vector<std::uint64_t>;
  using Lock = std::scoped_lock<std::mutex>;

  [[nodiscard]] std::size_t lane_of(const Lock& lock, Queue queue);

  std::mutex mutex_;
  std::map<Queue, std::size_t> lanes_;
  std::vector<Clock> clocks_;  ///< By lane.
  std::unordered_map<EventId, Clock> events_;
  Clock host_;  ///< What any thread has waited for, which comes before all later work.
};

}  // namespace torch_pool
