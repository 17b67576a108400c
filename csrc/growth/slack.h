#pragma once

#include <algorithm>
#include <cstdint>
#include <unordered_set>

#include "base/units.h"

namespace torch_pool {

/// Decides how far the bytes held may exceed the peak of bytes used before pages move instead.
///
/// A move costs driver calls every time, so a job that makes the same moves every step gets more.
/// The layers of one model repeat a miss too, but a job whose shapes vary soon brings a new one. So
/// a loop is a miss that was seen before, long after the last new one.
class Slack {
 public:
  /// The same request with the same bytes in use is almost surely the same point of a program.
  struct Point {
    Bytes size = 0;
    Bytes used = 0;
    std::uint64_t allocations = 0;  ///< A running count, which may have been reset.
  };

  void note_move(const Point& point) {
    if (seen_.size() >= kRemembered) seen_.clear();
    ++repeats_;
    if (seen_.insert(signature(point)).second || point.allocations < last_new_) {
      last_new_ = point.allocations;
      repeats_ = 0;
    }
  }

  /// The bytes that may be held. `share` is the `slack` setting. What a loop was granted stays.
  [[nodiscard]] Bytes ceiling(double share, Bytes peak, const Point& point) {
    Bytes basis = std::max(peak, kSmallestBasis);
    if (seen_.contains(signature(point))) {
      if (repeats_ >= kManyRepeats) {
        basis = kLoopFactor * std::max(peak, kLoopFactor * kSmallestBasis);
      } else if (point.allocations >= last_new_ + kManyAllocations) {
        basis *= kLoopFactor;
      }
    }
    ceiling_ = std::max(ceiling_, peak + static_cast<Bytes>(share * static_cast<double>(basis)));
    return ceiling_;
  }

 private:
  /// A share of a small pool would be less than one page.
  static constexpr Bytes kSmallestBasis = kGiB;
  static constexpr Bytes kLoopFactor = 4;
  static constexpr std::uint64_t kManyAllocations = 2048;
  static constexpr std::uint64_t kManyRepeats = 256;
  static constexpr std::size_t kRemembered = 4096;

  static std::uint64_t signature(const Point& point) {
    return (point.size * 0x9E3779B97F4A7C15ULL) ^ point.used;
  }

  std::unordered_set<std::uint64_t> seen_;
  Bytes ceiling_ = 0;
  std::uint64_t last_new_ = 0;
  std::uint64_t repeats_ = 0;
};

}  // namespace torch_pool
