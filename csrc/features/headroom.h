#pragma once

#include <chrono>

#include "growth/reclaimer.h"

namespace torch_pool {

/// Gives back the headroom that tensors have borrowed, as their pages fall idle. It never waits.
/// Safe from any thread, without the pool's lock.
///
/// A job that borrows it again and again would pay for new pages in every step. That one keeps it
/// until it has stopped allocating for a while.
class Headroom {
 public:
  Headroom(Arena& arena, PageStore& pages, StreamOrder& order, Reclaimer& reclaimer)
      : arena_(arena), pages_(pages), order_(order), reclaimer_(reclaimer) {}

  /// Whether a block that has just been freed calls for `start_repaying`. Needs the lock.
  [[nodiscard, gnu::noinline]] bool is_helped_by(const Block& block) const;
  /// Records a fence, and gives back what is idle already. True if `repay` should be called soon.
  bool start_repaying();
  /// Gives back what is idle by now. True if more may be, once a fence passes.
  bool repay();
  /// Starts repaying if a job that was keeping the headroom has gone quiet. True if it should be
  /// called again in a while.
  bool watch_for_quiet();

 private:
  using Clock = std::chrono::steady_clock;

  /// Zero while the job keeps it.
  [[nodiscard]] Bytes due() const;

  Arena& arena_;
  PageStore& pages_;
  StreamOrder& order_;
  Reclaimer& reclaimer_;
  // Under the pool's lock.
  std::optional<Clock::time_point> quiet_since_;  ///< Empty unless it is being watched for.
  std::uint64_t allocations_ = 0;
};

}  // namespace torch_pool
