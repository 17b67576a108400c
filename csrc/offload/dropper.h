#pragma once

#include "offload/costs.h"
#include "offload/meter.h"
#include "offload/tape.h"

namespace torch_pool {

/// No device or host has memory here. Each dropped tensor gets addresses of its own, by which the
/// gate finds it.
inline constexpr Range kNowhere{Address{Bytes{1} << 62U}, Bytes{1} << 61U};

/// Ranks tensors by what it costs to make them again, drops the cheapest, and keeps their sources
/// as they are. Not thread-safe. See Note [The tape].
///
/// A tensor's *price* is the time that its chain takes, over the time of a copy to the host.
/// Operators that are needed for another dropped tensor count as free.
class Dropper {
 public:
  Dropper(Pool& pool, const Forecast& forecast, Inventory& inventory, const Costs& costs,
          Meter& meter)
      : pool_(pool), forecast_(forecast), inventory_(inventory), costs_(costs), meter_(meter) {}

  /// Call as the gate goes up.
  void start() { last_cheap_.reset(); }

  /// It is movable, on the device, and no call is using it. It is ranked once it has rested.
  void list(Tracked& tensor);
  /// The same, at once.
  void rank(Tracked& tensor);
  void unlist(Tracked& tensor);

  /// Whether the job has lately had tensors that are cheaper to make again than to send.
  [[nodiscard]] bool is_of_use();
  /// Of those that are not needed before `soonest`.
  [[nodiscard]] Tracked* dearest(Forecast::Tick soonest);
  /// Of those that are not needed within `gap` events. Null if there is none.
  Tracked* drop_cheapest(double highest_price, Forecast::Tick gap);
  /// The last resort, for when the forecast misleads, as in a graph that is used twice. It takes
  /// the first that can go. With `at_any_cost`, much may have to be made again at once.
  [[nodiscard]] Tracked* drop_from_nearest_sources(std::span<Tracked* const> tensors,
                                                   bool at_any_cost);

  /// A dropped tensor has been made again, or is gone. Returns the sources that it had.
  std::vector<Tracked*> let_go(Tracked& tensor);
  /// The last one to be made of those whose storages are gone, and that are the source of none.
  [[nodiscard]] Tracked* last_dead(std::uint64_t& before) const;
  [[nodiscard]] const std::map<std::uint64_t, Tracked*>& dropped() const { return dropped_; }

  /// One replay has taken so many bytes.
  void note_burst(Bytes size) { bursts_.front() = std::max(bursts_.front(), size); }
  /// The room that the next one may need.
  [[nodiscard]] Bytes burst() const { return dropped_.empty() ? 0 : std::ranges::max(bursts_); }
  void close_step() { bursts_ = {0, bursts_.front()}; }

 private:
  /// Prices within a quarter of each other are alike, and the furthest of those goes first.
  struct Rank {
    int grade = 0;
    Forecast::Tick nearness = 0;
    std::uint64_t serial = 0;
    auto operator<=>(const Rank&) const = default;
  };
  using Queue = std::map<Rank, Tracked*>;

  void put(Queue& queue, Rank rank, Tracked& tensor);
  void rank_at(int grade, Tracked& tensor);
  /// Ranks those that have rested for so many events. False if there were none.
  bool rank_rested(Forecast::Tick events = kRecompute.rest);
  [[nodiscard]] Tracked* drop_ranked(double highest_price, Forecast::Tick gap);
  [[nodiscard]] int grade_of(const Tracked& tensor, const std::optional<Chain>& chain) const;
  /// Whether too much would have to be made again at once.
  [[nodiscard]] bool joins_too_much(Tracked& tensor, const Chain& chain);
  [[nodiscard]] bool drop(Tracked& tensor, Chain chain);

  Pool& pool_;
  const Forecast& forecast_;
  Inventory& inventory_;
  const Costs& costs_;
  Meter& meter_;
  Queue resting_, ranked_;
  std::unordered_map<Tracked*, std::pair<Queue*, Queue::iterator>> listed_;
  std::map<std::uint64_t, Tracked*> dropped_;  ///< By serial.
  std::optional<Forecast::Tick> last_cheap_;
  std::array<Bytes, 2> bursts_{};  ///< In this step, and in the last.
};

}  // namespace torch_pool
