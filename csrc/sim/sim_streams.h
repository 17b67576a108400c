#pragma once

#include <deque>
#include <functional>
#include <map>
#include <optional>
#include <vector>

#include "sim/sim_memory.h"

namespace torch_pool {

/// One stream of one simulated device.
using QueueId = std::pair<int, Stream>;

/// For each queue, how many of its tasks come before some moment: a vector clock.
using Clock = std::map<QueueId, std::uint64_t>;

struct Task {
  Range addresses;
  std::vector<Extent> extents;
  /// Tasks of different owners must not race for the same memory. Zero opts out.
  std::uint64_t owner = 0;
  std::function<void()> body;
};

/// The streams of one or more simulated devices. Not thread-safe.
///
/// Races are found when a task is queued, from what is known to come before it, so that finding one
/// does not depend on the order in which lagging tasks happen to run.
class SimStreams {
 public:
  /// Throws `std::logic_error` if the task could race with another owner's.
  void submit(QueueId queue, Task task);

  /// The moment when everything now in `queue` is done.
  [[nodiscard]] Clock moment(QueueId queue) { return queues_[queue].clock; }
  /// The moment when everything now queued on `device` is done.
  [[nodiscard]] Clock moment(int device) const;

  /// Those that were ever given work or a wait.
  [[nodiscard]] std::vector<Stream> streams_of(int device) const;

  void wait(QueueId queue, const Clock& moment);
  [[nodiscard]] bool has_passed(const Clock& moment) const;
  void run_until(const Clock& moment);
  /// Runs up to `count` tasks of `queue`, and whatever they wait for.
  void run(QueueId queue, std::uint64_t count);

  [[nodiscard]] bool will_touch(Range addresses) const;

 private:
  struct Entry {
    Task task;
    Clock after;
  };
  struct Queue {
    Clock clock;
    std::deque<Entry> waiting;
    std::uint64_t done = 0;
  };

  std::map<QueueId, Queue> queues_;
};

}  // namespace torch_pool
