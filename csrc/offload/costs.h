#pragma once

#include <deque>
#include <unordered_map>

#include "base/runtime.h"
#include "offload/call.h"

namespace torch_pool {

/// Learns how long operators and copies take on this device, by timing the first few of each kind.
/// From that it tells how far the bus is behind the kernels, without asking the device, which may
/// be far behind the host. Not thread-safe.
class Costs {
 public:
  explicit Costs(StreamCalls& driver) : driver_(driver) {}

  // These surround the kernels of an operator. Its stream must last, and not be capturing.
  void begin(Call& call);
  /// The operator has allocated, which may have held up its stream.
  void restart();
  void end(Call& call, Bytes made);

  /// Runs `copy`, which queues a copy to the host on `stream`. Returns when that will be done.
  Seconds send(Bytes size, Stream stream, const std::function<void()>& copy);

  [[nodiscard]] Seconds of(Workload work) const;
  [[nodiscard]] Seconds over_bus(Bytes size) const { return of({kBus, size}); }

  /// The time that all kernels so far take.
  [[nodiscard]] Seconds now() const { return now_; }
  void wait_until(Seconds time) { now_ = std::max(now_, time); }
  /// Whether the queued copies will outlast any one operator.
  [[nodiscard]] bool is_bus_busy() const { return bus_free_ > now_ + std::ranges::max(longest_); }
  void close_step();

 private:
  static constexpr Forecast::Key kBus = 1;

  struct Rate {
    int samples = 0;
    double seconds_per_byte = 0;  ///< The least so far, since a stall only ever adds time.
  };
  struct Sample {
    Workload work;
    Stream stream{};
    std::unique_ptr<Event> start{};
    std::unique_ptr<Event> end{};
  };

  [[nodiscard]] bool wants_sample(Forecast::Key kind);
  /// Null if the driver fails.
  [[nodiscard]] std::unique_ptr<Event> stamp(Stream stream);
  void finish(Sample sample);
  void read_samples();

  StreamCalls& driver_;
  std::unordered_map<Forecast::Key, Rate> rates_;
  std::optional<Sample> open_;  ///< One operator is timed at a time,
  std::thread::id opener_;      ///< on this thread.
  std::deque<Sample> queued_;
  Seconds now_{};
  Seconds bus_free_{};
  std::array<Seconds, 2> longest_{};  ///< Of the operators in this step, and in the last.
};

}  // namespace torch_pool
