#pragma once

#include <optional>

#include "driver/device.h"
#include "growth/move_policy.h"

namespace torch_pool {

/// Chooses the size of new pages. Not thread-safe.
///
/// The driver charges by the page and not by the byte, but a large page strands more when a small
/// block outlives its neighbours. So pages are small, unless there is room to spare and the memory
/// is likely to stay, or to be given back whole.
class PageSizes {
 public:
  /// The largest page otherwise.
  static constexpr Bytes kUsualLargest = 8 * kMiB;

  PageSizes(const Stats& stats, const DeviceTraits& traits) : stats_(stats), traits_(traits) {}

  /// `chosen` is the `page_size` setting. It forgets any habit.
  void choose(std::optional<Bytes> chosen, Bytes budget);
  [[nodiscard]] Bytes smallest() const { return chosen_.value_or(traits_.granularity); }
  [[nodiscard]] Bytes for_request(Bytes size) const;
  /// Zero unless the job has long been adding blocks without freeing any, as when it loads a model
  /// or fills a cache. Such blocks tend to stay, so each may have pages of its own.
  [[nodiscard]] Bytes for_lasting();
  /// Zero unless the pool is growing back after the cache was emptied out of habit.
  [[nodiscard]] Bytes for_regrowth() const;
  /// The same, made smaller or zero so that what such pages strand fits into the room that the
  /// job's steps leave unused. `room` is what the pool may still grow by, before it serves a
  /// request of `size`.
  [[nodiscard]] Bytes for_regrowth_within(Bytes room, Bytes size) const;
  /// The bytes that the pool is expected to grow by, in all, before the cache is emptied again.
  [[nodiscard]] Bytes regrowth() const { return regrowth_; }
  /// For the inside of a live block that is resumed. Zero if its pages should be as they were.
  [[nodiscard]] Bytes for_resumed(Bytes block) const;
  /// For device pages that replace a host page of `size`.
  [[nodiscard]] Bytes for_promoted(Bytes size) const;

  /// The cache was emptied, which gave back `released` bytes. `need` is the most that the pool
  /// would have held since the last time, if its pages stranded nothing.
  void note_trim(Bytes released, Bytes need);

 private:
  [[nodiscard]] Bytes for_any_step(Bytes room, Bytes size) const;
  [[nodiscard]] Bytes for_alike_steps(Bytes room, Bytes size) const;

  const Stats& stats_;
  const DeviceTraits& traits_;
  std::optional<Bytes> chosen_;
  Bytes last_released_ = 0;  ///< Zero unless growing it back took much of the job's time.
  Bytes regrowth_ = 0;
  Bytes largest_step_ = 0;  ///< The most that a recent trim gave back.
  Bytes budget_ = kUnlimited;
  Bytes after_trim_ = 0;  ///< The bytes held then.
  Bytes need_ = 0;        ///< Of the last step.
  int repeats_ = 0;       ///< The latest steps in a row that needed what the one before did.
  double work_ = 0;
  std::uint64_t freed_ = 0;  ///< How many large blocks had been freed when a miss last looked,
  std::uint64_t added_ = 0;  ///< and how many had been allocated when that last changed.
};

}  // namespace torch_pool
