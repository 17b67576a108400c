#pragma once

#include <deque>
#include <map>
#include <string>

#include "base/runtime.h"
#include "driver/stream_calls.h"

namespace torch_pool {

/// What offloading did in one step.
struct OffloadReport {
  // On the host. Activations are all the movable tensors, at their peak.
  Bytes weights = 0, state = 0, activations = 0, other = 0;
  Bytes sent = 0, fetched = 0;
  Bytes released = 0;  ///< The part of what was sent that then left the device.
  Bytes in_place = 0;  ///< What operators read or wrote on the host.
  Bytes spilled = 0;   ///< New tensors that never were on the device.
  Bytes dropped = 0;   ///< At their peak.
  Bytes recomputed = 0;
  Seconds time_recomputing{};  ///< By the times that the same operators took at first.
  Seconds waiting{};           ///< For copies, and for pages to be swapped.
  Seconds time_in_place{};
  Seconds time{};              ///< Zero unless it is about a whole step.
  std::string_view busiest{};  ///< The operator that used most in place.
  Bytes busiest_bytes = 0;

  /// What would make the step faster, or nothing.
  [[nodiscard]] std::string_view remedy() const;
  [[nodiscard]] std::string warning(const std::string& device) const;
};

/// Adds up what offloading costs, step by step. It never waits for the device. Not thread-safe.
class Meter {
 public:
  /// What a stretch of a stream's time was spent on.
  enum class Cost : std::uint8_t { waiting, in_place };

  explicit Meter(StreamCalls& driver) : driver_(driver) {}

  [[nodiscard]] OffloadReport& step() { return step_; }
  void count_in_place(std::string_view name, Bytes size);

  /// Null if the stretch will not be timed. The stream must last, and not be capturing.
  [[nodiscard]] std::unique_ptr<Event> start(Stream stream);
  void stop(std::unique_ptr<Event> start, Stream stream, Cost cost);

  /// Returns the step's sizes.
  OffloadReport close_step();
  /// Of the last step, or of all so far until one has ended. The device may be a few steps behind,
  /// and its times are then those of the last step that it has finished.
  [[nodiscard]] OffloadReport report();
  void reset();

 private:
  struct Span {
    std::unique_ptr<Event> start;
    std::unique_ptr<Event> end;
    Cost cost;
    bool ends_step = false;
  };

  void read_spans();

  StreamCalls& driver_;
  OffloadReport step_;
  std::optional<OffloadReport> last_;
  std::optional<Instant> began_;
  std::map<std::string_view, Bytes> by_operator_;
  std::deque<Span> spans_;
  bool has_spans_ = false;             ///< In this step.
  std::array<Seconds, 2> adding_{};    ///< By cost, for the step whose spans are being read.
  std::array<Seconds, 2> finished_{};  ///< For the one before.
};

}  // namespace torch_pool
