#pragma once

#include "growth/grower.h"
#include "growth/reclaimer.h"

namespace torch_pool {

/// The pool's own remedies for a miss, from the cheapest to the most intrusive. Safe from any
/// thread, without the pool's lock. docs/design.md lists them.
class MissLadder {
 public:
  MissLadder(Arena& arena, PageStore& pages, StreamOrder& order, Planner& planner, Grower& grower,
             Reclaimer& reclaimer, ActivityLog& activity)
      : arena_(arena),
        pages_(pages),
        order_(order),
        planner_(planner),
        grower_(grower),
        reclaimer_(reclaimer),
        activity_(activity) {}

  /// Needs the lock.
  void apply(const Settings& settings);
  /// Takes back finished frees, and serves the miss if a free block or a remembered loan will do.
  [[nodiscard]] std::optional<Receipt> catch_up(Miss& miss, const Request& request);
  /// Goes on from there. Empty if every remedy has failed.
  [[nodiscard]] std::optional<Receipt> climb(Miss& miss, const Request& request);

 private:
  /// Needs the lock.
  [[nodiscard]] std::optional<Receipt> take_loan(const Miss& miss, const Request& request);
  void release_unsuitable_pages(const Miss& miss);
  [[nodiscard]] std::optional<Receipt> try_serve(Miss& miss, const Request& request);
  void limit_pending(const Miss& miss);
  [[nodiscard]] bool has_many_stale_mappings();
  [[nodiscard]] std::optional<Receipt> serve_at_limit(Miss& miss, const Request& request);
  [[nodiscard]] bool could_fit(Miss& miss);
  [[nodiscard]] std::optional<Receipt> serve_behind_waits(Miss& miss, const Request& request);
  [[nodiscard]] bool may_make_stream_wait(const Miss& miss) const;
  bool wait_for_oldest_pending(const Miss& miss);
  [[nodiscard]] std::optional<Receipt> borrow(const Miss& miss, const Request& request);

  Arena& arena_;
  PageStore& pages_;
  StreamOrder& order_;
  Planner& planner_;
  Grower& grower_;
  Reclaimer& reclaimer_;
  ActivityLog& activity_;
  Bytes most_pending_ = kUnlimited;  ///< Under the pool's lock.
};

}  // namespace torch_pool
