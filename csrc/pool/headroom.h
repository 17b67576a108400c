#pragma once

#include <chrono>

#include "growth/reclaimer.h"

namespace torch_pool {

/// Gives back the headroom that tensors have borrowed, as their pages fall idle. It never waits.
///
///
/// A job that borrows it again and again would pay for new pages in every step. That one keeps it
/// until it has stopped allocating for a while.
class Headroom {
 public:
  Headroom(SharedArena& arena, StreamOrder& order, Reclaimer& reclaimer)
      : arena_(arena), order_(order), reclaimer_(reclaimer) {}

  /// Whether a block that has just been freed calls for `start_repaying`.
  [[nodiscard, gnu::noinline]] bool is_helped_by(const ArenaLock& lock, const Block& block);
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

  SharedArena& arena_;
  StreamOrder& order_;
  Reclaimer& reclaimer_;
  UnderLock<std::optional<Clock::time_point>> quiet_since_;  ///< Empty unless it is watched for.
  UnderLock<std::uint64_t> allocations_;
};

}  // namespace torch_pool
