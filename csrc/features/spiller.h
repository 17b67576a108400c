#pragma once

#include <chrono>

#include "growth/grower.h"
#include "growth/reclaimer.h"

namespace torch_pool {

/// Backs a request's shortfall with host pages. Safe from any thread, without the pool's lock.
///
/// Spilled blocks live in a space of their own, where no hit looks. Its idle device pages move out
/// like any others. Its idle host pages move only under another request that has to spill.
class Spiller {
 public:
  using Warn = std::function<void(const std::string&)>;

  Spiller(Arena& arena, PageStore& pages, StreamOrder& order, Planner& planner, Grower& grower,
          Reclaimer& reclaimer, Warn warn)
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

  // These need the lock.

  void apply(const Settings& before, const Settings& after);
  /// Whether it is a kind of request that can spill, were spilling on.
  [[nodiscard]] bool suits(const Miss& miss) const;
  [[nodiscard]] bool may_spill(const Miss& miss) const;
  /// Brings the statistic of spilled bytes up to date.
  void sample();

 private:
  enum class HostPages : std::uint8_t { unknown, present, missing };

  void announce(Address block);
  [[nodiscard]] Bytes spilled_pages() const {
    return arena_.ledger().on_host() - arena_.demoted().bytes();
  }

  Arena& arena_;
  PageStore& pages_;
  StreamOrder& order_;
  Planner& planner_;
  Grower& grower_;
  Reclaimer& reclaimer_;
  Warn warn_;
  // Under the pool's lock.
  HostPages host_pages_ = HostPages::unknown;
  std::chrono::steady_clock::time_point last_spill_;
  bool warns_ = true;
  bool announced_ = false;
};

}  // namespace torch_pool
