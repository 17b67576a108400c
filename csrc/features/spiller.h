#pragma once

#include <chrono>

#include "features/migration.h"
#include "growth/grower.h"

namespace torch_pool {

/// Backs a request's shortfall with host pages, and brings it back to the device. Safe from any
/// thread, without the pool's lock.
///
/// Spilled blocks live in a space of their own, where no hit looks. Its idle device pages move out
/// like any others. Its idle host pages move only under another request that has to spill.
class Spiller {
 public:
  using Warn = std::function<void(const std::string&)>;

  Spiller(Arena& arena, PageStore& pages, StreamOrder& order, Planner& planner, Grower& grower,
          Reclaimer& reclaimer, Migrations& migrations, Warn warn)
      : arena_(arena),
        pages_(pages),
        order_(order),
        planner_(planner),
        grower_(grower),
        reclaimer_(reclaimer),
        migrations_(migrations),
        warn_(std::move(warn)) {}

  /// Finds out whether host pages work, when spilling is first allowed and not when it is needed.
  void probe();
  /// Empty if the request may not spill, or there is no room for it.
  [[nodiscard]] std::optional<Receipt> serve(const Miss& failed, const Request& request);
  /// Replaces host pages with device pages, as far as there is room. Returns the bytes moved.
  Bytes unspill(const Caller& caller);
  /// Releases idle host pages once a spike is over. True if more may go later.
  bool tidy();

  // These need the lock.

  /// Call when a setting changes that the probe depends on.
  void forget_probe();
  /// Whether it is a kind of request that can spill, were spilling on.
  [[nodiscard]] bool suits(const Miss& miss) const;
  [[nodiscard]] bool may_spill(const Miss& miss) const;
  /// Brings the statistic of spilled bytes up to date.
  void sample();

 private:
  enum class HostPages : std::uint8_t { unknown, present, missing };

  void announce(Address block);
  [[nodiscard]] std::vector<std::pair<Area*, Range>> host_pages() const;
  [[nodiscard]] bool promote(const Migrations::Turn& turn, Miss miss, Range home, Address scratch);

  Arena& arena_;
  PageStore& pages_;
  StreamOrder& order_;
  Planner& planner_;
  Grower& grower_;
  Reclaimer& reclaimer_;
  Migrations& migrations_;
  Warn warn_;
  // Under the pool's lock.
  HostPages host_pages_ = HostPages::unknown;
  std::chrono::steady_clock::time_point last_spill_;
  bool announced_ = false;
};

}  // namespace torch_pool
