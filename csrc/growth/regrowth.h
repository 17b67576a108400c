#pragma once

#include <optional>

#include "growth/move_policy.h"

namespace torch_pool {

/// Notices a job that empties the cache after each short step, and says how the pool should grow
/// back. Not thread-safe.
///
/// Note [Private pages]. Such a job would spend most of its time making small pages. Large pages
/// that any blocks share are no answer: nothing says which blocks will outlive the step, and each
/// that does keeps its whole page. So the job gets *private* pages of the sizes of the stock
/// allocator's segments, in a heap where no hit looks and no block spans two. They strand what
/// those segments would. Near the limit that is too much, and each serves blocks of one size only.
class Regrowth {
 public:
  Regrowth(const Stats& stats, Bytes granularity) : stats_(stats), granularity_(granularity) {}

  /// The cache was emptied, which gave back `released` bytes. `need` is the most that the pool
  /// would have held since the last time, if its pages stranded nothing.
  void note_trim(Bytes released, Bytes need);
  void forget() { costly_steps_ = 0; }
  /// Whether the job has the habit, and has not left it behind in the current step.
  [[nodiscard]] bool is_under_way() const;

  /// The methods below need to know, once in each step, the most that the pool could hold.
  [[nodiscard]] bool knows_limit() const { return spare_.has_value(); }
  void set_limit(Bytes limit);
  /// Whether there is room to use private pages as the stock allocator uses its segments: for any
  /// block that fits, and for several at once.
  [[nodiscard]] bool may_split() const;
  /// Otherwise, the size of the private page for a request. Zero if it should share pages.
  [[nodiscard]] Bytes private_page_for(Bytes size) const;
  void note_private_page(Bytes size);
  /// The size of the pages that smaller requests share. Zero if they should get the usual ones.
  [[nodiscard]] Bytes shared_page() const;
  /// Beyond this many bytes held, idle private pages make way for new ones.
  [[nodiscard]] Bytes ceiling() const;

  /// Whether enough was freed for a fence to be worth its time. Emptying the cache can then release
  /// those pages while the device finishes the step.
  [[nodiscard]] bool claim_fence();

 private:
  const Stats& stats_;
  Bytes granularity_;
  int costly_steps_ = 0;  ///< In a row, up to the number that makes a habit.
  // The largest of the recent steps.
  Bytes need_ = 0;
  double step_work_ = 0;
  // Of the current step.
  double work_at_start_ = 0;
  std::optional<Bytes> spare_;  ///< The room that its pages may leave unused.
  Bytes limit_ = 0;
  Bytes wasted_ = 0;
  Bytes created_ = 0;
  Bytes high_since_fence_ = 0;
};

}  // namespace torch_pool
