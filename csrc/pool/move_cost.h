#pragma once

#include <chrono>
#include <cmath>
#include <optional>
#include <string>

#include "growth/move_policy.h"

namespace torch_pool {

/// Notices when moves go on taking much of a job's time. Not thread-safe.
class MoveCost {
 public:
  using Clock = std::chrono::steady_clock;

  /// Call now and then with the time that moves have taken in all. Once, when they have taken over
  /// 2% for two periods in a row, it returns their share.
  [[nodiscard]] std::optional<double> check(Clock::time_point now,
                                            std::chrono::nanoseconds moving) {
    if (!start_ || moving < moving_at_start_) begin_period(now, moving);
    const Clock::duration passed = now - start_.value_or(now);
    if (costly_periods_ == kPeriodsToWarn || passed < kPeriod) return std::nullopt;
    const double share = std::chrono::duration<double>(moving - moving_at_start_) / passed;
    costly_periods_ = share > kCostlyShare ? costly_periods_ + 1 : 0;
    begin_period(now, moving);
    return costly_periods_ == kPeriodsToWarn ? std::optional(share) : std::nullopt;
  }

 private:
  static constexpr std::chrono::seconds kPeriod{10};
  static constexpr int kPeriodsToWarn = 2;  ///< The first may be the job's warm-up.
  static constexpr double kCostlyShare = 0.02;

  void begin_period(Clock::time_point now, std::chrono::nanoseconds moving) {
    start_ = now;
    moving_at_start_ = moving;
  }

  std::optional<Clock::time_point> start_;
  std::chrono::nanoseconds moving_at_start_{};
  int costly_periods_ = 0;
};

[[nodiscard]] inline const char* remedy_for(MoveCause cause) {
  if (cause == MoveCause::at_limit)
    return "because the job is at its limit and its shapes do not repeat. Raise the budget or"
           " free some of the GPU, or pad batches to a few sizes. page_size=32MiB moves fewer"
           " pages, but needs more memory.";
  if (cause == MoveCause::chosen_slack)
    return "to stay within the slack that was set. Set a larger one, or slack=auto.";
  return "because its shapes keep changing. Set slack=100% to let the pool grow instead, or"
         " page_size=32MiB to move fewer pages.";
}

/// Says why moves cost a job `share` of its time, and what to set.
[[nodiscard]] inline std::string describe_move_cost(int device, double share, MoveCause cause) {
  return "torch_pool spends " + std::to_string(std::lround(100 * share)) +
         "% of this job's time moving pages on GPU " + std::to_string(device) + ", " +
         remedy_for(cause);
}

}  // namespace torch_pool
