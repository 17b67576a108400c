#pragma once

#include <array>
#include <optional>
#include <thread>
#include <unordered_map>

#include "base/units.h"

namespace torch_pool {

/// Some bytes of a block, counted from its start.
struct Part {
  Bytes offset = 0;
  Bytes size = 0;

  [[nodiscard]] bool contains(Part other) const {
    return offset <= other.offset && other.offset + other.size <= offset + size;
  }
};

/// Foretells when a tensor will be used next, and how the job's memory will rise until then, from
/// what followed the last time that the job was in the same place. Not thread-safe.
///
/// Note [Places]. An *event* is an operator or a large allocation, and time is counted in events.
/// An *anchor* is a tensor that outlasts the steps, such as a weight. A thread's *place* is a hash
/// of the last two anchors that it used and of its events since. So each layer of each pass has
/// places of its own, sizes do not matter, and a detour is forgotten two anchors later.
class Forecast {
 public:
  using Tick = std::uint64_t;
  using Key = std::uint64_t;

  /// What followed a use of a tensor.
  struct Next {
    Tick gap = 0;
    bool is_free = false;     ///< It was freed, and not used.
    bool wants_copy = false;  ///< The use would have been slow on the host.
    Part part{};
  };

  struct Event {
    Key action = 0;
    Key anchor = 0;   ///< The name of one, or zero.
    Bytes need = 0;   ///< What would be live if nothing were offloaded.
    Bytes taken = 0;  ///< By an allocation.
  };

  [[nodiscard]] static Key combine(Key first, Key second);

  void advance(const Event& event);
  [[nodiscard]] Tick now() const { return now_; }
  /// Names one operand of the latest event, in this step and in later ones.
  [[nodiscard]] Key key(std::size_t operand) const { return combine(place_, operand); }

  void learn(Key use, const Next& next) { uses_[use] = {next, now_}; }
  [[nodiscard]] std::optional<Next> after(Key use) const;
  /// The highest need that is expected within so many events.
  [[nodiscard]] Bytes peak(Tick events) const;
  /// The part of that which is taken in the last few events before it, as by a loss.
  [[nodiscard]] Bytes climb(Tick events) const;

  /// A *step* is the longest round of places that the job repeats. Zero until there has been one.
  [[nodiscard]] Tick step_length() const { return step_length_; }
  /// Whether the job has been in each place a few times, on average.
  [[nodiscard]] bool is_settled() const;
  /// True once after each end of a step.
  [[nodiscard]] bool take_step_end();

 private:
  struct Trail {
    Key anchor = 0;
    Key place = 0;
  };
  struct Moment {
    Key place = 0;
    Bytes need = 0;
    Bytes taken = 0;
  };
  struct Lesson {
    Next next;
    Tick time = 0;
  };

  [[nodiscard]] const Moment& moment_at(Tick time) const;
  /// When the need was highest, within so many events of the last time in this place.
  [[nodiscard]] std::optional<Tick> time_of_peak(Tick events) const;
  void remember(const Moment& moment);
  void note_ratio(double ratio);
  void note_return(Tick interval);
  void forget_old();

  Tick now_ = 0;
  Key place_ = 0;
  std::unordered_map<std::thread::id, Trail> trails_;
  std::unordered_map<Key, Tick> visits_;  ///< The latest to each place.
  std::unordered_map<Key, Lesson> uses_;

  std::vector<Moment> moments_;  ///< A ring, with one for each of the latest events.
  std::vector<Tick> peaks_;      ///< When the need was highest in each group of those.
  Tick lag_ = 0;                 ///< The job was in the same place so many events ago.
  /// The latest allocations' sizes over those of then, and the median of that.
  std::array<double, 9> ratios_{1, 1, 1, 1, 1, 1, 1, 1, 1};
  double scale_ = 1;
  std::size_t ratios_noted_ = 0;

  Tick known_in_a_row_ = 0;  ///< The latest events, in places where the job had been before.
  std::array<Bytes, 3> step_peaks_{};  ///< Of this step, and of the two before.
  Key step_place_ = 0;
  Tick last_return_ = 0;  ///< To that place.
  Tick step_start_ = 0;
  Tick step_length_ = 0;
  bool has_step_ended_ = false;
};

}  // namespace torch_pool
