#pragma once

#include <cstdint>
#include <optional>
#include <unordered_map>
#include <unordered_set>

#include "arena/loans.h"

namespace torch_pool {

/// About how long a job has run, in microseconds, judged by its allocations alone: a kernel is
/// launched for each, and goes over its bytes. Unlike a clock, this gives a replay the job's
/// decisions.
[[nodiscard]] inline double work_done(const Stats& stats) {
  constexpr double kPerAllocation = 5;
  constexpr double kBytesPerMicrosecond = 1e6;
  return (static_cast<double>(stats.live_blocks.all.ever_added) * kPerAllocation) +
         (static_cast<double>(stats.live_bytes.all.ever_added) / kBytesPerMicrosecond);
}

/// Why the pool moves pages where it could otherwise grow.
enum class MoveCause : std::uint8_t { at_limit, chosen_slack, changing_shapes };

/// Decides whether a miss moves pages, borrows them, or grows the pool. Not thread-safe.
///
/// A move saves memory and costs driver calls, and so does a fence. A job may spend a fixed sum on
/// them while its layout settles, and after that a hundredth of its time. Beyond that the pool
/// grows, as long as there is room. A user who sets `slack` gets that limit on the memory instead,
/// whatever it costs.
class MovePolicy {
 public:
  MovePolicy(const Stats& stats, const PageTable& table) : stats_(stats), table_(table) {}

  void set_slack(std::optional<double> slack) { slack_ = slack; }
  [[nodiscard]] bool has_chosen_slack() const { return slack_.has_value(); }
  /// Forgets what the job has done.
  void start_again();

  /// The bytes that may be held before pages move, for a job whose peak in use is `peak`.
  [[nodiscard]] Bytes ceiling(Bytes peak, Bytes request);
  /// Whether a request should borrow pages. A loan maps all of them anew, so that takes a loop of
  /// fixed shape, in which requests of this size have moved as much already.
  [[nodiscard]] bool wants_loan(Point point, Bytes size) const;
  /// The bytes that may be held so that a loan finds enough whole pages.
  [[nodiscard]] Bytes ceiling_for_loans(Bytes peak) const;
  /// Whether moves have used up their share of the job's time.
  [[nodiscard]] bool prefers_growth();
  void note_move(Point point, Bytes size, std::size_t pages, Bytes moved);
  /// Whether a miss may record a fence to get another stream's memory.
  [[nodiscard]] bool pay_for_fence();

  /// A miss is about to move pages. It is forced to if there is no room to grow by as much.
  void note_choice(bool is_forced);
  /// The cause of most of the recent moves.
  [[nodiscard]] MoveCause cause() const;

 private:
  void forget_misses();

  const Stats& stats_;
  const PageTable& table_;
  std::optional<double> slack_;
  std::unordered_set<Point> points_;
  std::unordered_map<Bytes, Bytes> moved_by_size_;
  /// A point has needed a move for the second time, and no new size has needed one since.
  bool is_looping_ = false;
  double spent_ = 0;  ///< On moves, in microseconds, less what the job has earned since.
  double spent_on_fences_ = 0;
  double work_ = 0;
  int forced_lead_ = 0;  ///< How many more of the recent moves were forced than were not.
};

}  // namespace torch_pool
