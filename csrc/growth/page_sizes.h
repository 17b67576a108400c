#pragma once

#include <optional>

#include "growth/move_policy.h"

namespace torch_pool {

/// Chooses the size of new pages. Not thread-safe.
///
/// The driver charges by the page and not by the byte, but a large page strands more when a small
/// block outlives its neighbours. So pages are small, unless the job has the habit of emptying the
/// cache and growing again: memory that is taken and given back whole is cheaper in large ones.
class PageSizes {
 public:
  /// The largest page of a job without that habit.
  static constexpr Bytes kUsualLargest = 8 * kMiB;

  PageSizes(const Stats& stats, Bytes granularity) : stats_(stats), granularity_(granularity) {}

  /// `chosen` is the `page_size` setting. It forgets any habit.
  void choose(std::optional<Bytes> chosen);
  [[nodiscard]] Bytes smallest() const { return chosen_.value_or(granularity_); }
  [[nodiscard]] Bytes for_request(Bytes size) const;
  /// Zero unless the pool is growing back after the cache was emptied out of habit.
  [[nodiscard]] Bytes for_regrowth() const;
  /// Large pages strand more, so they are only for a job whose steps leave much of `room` unused.
  [[nodiscard]] bool has_room_to_spare(Bytes room) const {
    return stats_.held_bytes.all.current + room >= after_trim_ + regrowth_ + (regrowth_ / 2);
  }
  /// The bytes that the pool is expected to grow by, in all, before the cache is emptied again.
  [[nodiscard]] Bytes regrowth() const { return regrowth_; }
  /// For the inside of a live block that is resumed. Zero if its pages should be as they were.
  [[nodiscard]] Bytes for_resumed(Bytes block) const;

  /// The cache was emptied, which gave back `released` bytes.
  void note_trim(Bytes released);

 private:
  const Stats& stats_;
  Bytes granularity_;
  std::optional<Bytes> chosen_;
  Bytes last_released_ = 0;  ///< Zero unless growing it back took much of the job's time.
  Bytes regrowth_ = 0;
  Bytes after_trim_ = 0;  ///< The bytes held then.
  double work_ = 0;
};

}  // namespace torch_pool
