#pragma once

#include <array>
#include <deque>

#include "cooperation/job_status.h"

namespace torch_pool {

/// What a job has learnt about its own use of memory: how high it goes in a step, and how low it
/// comes between steps. All sizes are bytes live. Not thread-safe.
class UsageHistory {
 public:
  /// `high` is the most that was live in this turn, and `time_run` the time since the last call.
  void note_high(Bytes high, Duration time_run);
  /// With `forgets`, the peaks of earlier turns no longer count.
  void end_turn(bool forgets);
  /// The most that was live in the last few turns.
  [[nodiscard]] Bytes peak() const { return std::max(top_, earlier_peak_); }
  [[nodiscard]] Bytes top_of_turn() const { return top_; }
  /// How much further a job may go if its peak is still rising, and it now wants `wanted` live.
  [[nodiscard]] Bytes guess(Bytes wanted) const;

  /// Starts to look for the low point between steps. What was learnt earlier counts for a while.
  void start_watching(Instant now);
  /// `live` is from before the request. Call it for every request while watching.
  void note_request(Bytes live, Bytes size, Instant now);
  [[nodiscard]] Bytes trough() const { return std::min(spans_[0].low, spans_[1].low); }
  [[nodiscard]] bool is_near_trough(Bytes live) const;
  /// Whether the job has risen from the trough since it found it. If not, it may yet fall further.
  [[nodiscard]] bool is_sure_of_trough() const { return has_rebounded_; }

 private:
  /// The extremes of a stretch of time.
  struct Span {
    Bytes low = kUnlimited;
    Bytes high = 0;
  };

  [[nodiscard]] Bytes tolerance() const;

  Bytes top_ = 0;
  std::deque<Bytes> earlier_tops_;
  Bytes earlier_peak_ = 0;
  double recent_rise_ = 0;  ///< Of the peak. It fades.

  std::array<Span, 2> spans_{};  ///< The current one, and the one before.
  Bytes peak_of_spans_ = 0;      ///< The peak when they were last started afresh.
  Instant span_began_{};
  Duration span_length_{};
  Bytes after_last_request_ = 0;
  bool has_rebounded_ = false;
};

}  // namespace torch_pool
