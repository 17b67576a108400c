#pragma once

#include <chrono>

#include "growth/grower.h"
#include "growth/reclaimer.h"

namespace torch_pool {

/// Backs a request's shortfall with host pages.
///
/// Spilled blocks live in a space of their own, where no hit looks. Its idle device pages move out
/// like any others. Its idle host pages move only under another request that has to spill.
class Spill {
 public:
  using Warn = std::function<void(const std::string&)>;

  Spill(SharedArena& arena, PageStore& pages, StreamOrder& order, UnderLock<Planner>& planner,
        Grower& grower, Reclaimer& reclaimer, Warn warn)
      : arena_(arena),
        pages_(pages),
        order_(order),
        planner_(planner),
        grower_(grower),
        reclaimer_(reclaimer),
        warn_(std::move(warn)) {}

  /// Finds out whether host pages work, when spilling is first allowed and not when it is needed.
  void probe();
  /// Empty if the request may not spill, or there is no room for it.
  [[nodiscard]] std::optional<Receipt> serve(const Miss& failed, const Request& request);
  /// Releases idle host pages once a spike is over. True if more may go later.
  bool tidy();

  void apply(const ArenaLock& lock, const Settings& before, const Settings& after);
  /// Whether it is a kind of request that can spill, were spilling on.
  [[nodiscard]] bool suits(const ArenaLock& lock, const Miss& miss);
  [[nodiscard]] bool lacks_host_pages(const ArenaLock& lock) {
    return state_(lock).host_pages == Support::missing;
  }
  [[nodiscard]] bool may_spill(const ArenaLock& lock, const Miss& miss);

 private:
  enum class Support : std::uint8_t { unknown, present, missing };
  struct State {
    Support host_pages = Support::unknown;
    std::chrono::steady_clock::time_point last_spill;
    bool warns = true;
    bool has_warned = false;
  };

  void announce(Address block);

  SharedArena& arena_;
  PageStore& pages_;
  StreamOrder& order_;
  UnderLock<Planner>& planner_;
  Grower& grower_;
  Reclaimer& reclaimer_;
  Warn warn_;
  UnderLock<State> state_;
};

/// Brings the statistic of spilled bytes up to date, and returns it.
Bytes sample_spilled(const ArenaLock& lock);

}  // namespace torch_pool
