#pragma once

#include <optional>

#include "driver/device.h"
#include "ledger/stats.h"

namespace torch_pool {

/// Chooses the size of new pages that blocks may share. Not thread-safe.
///
/// The driver charges by the page and not by the byte, but a large page strands more when a small
/// block outlives its neighbours. So such pages stay small.
class PageSizes {
 public:
  /// The largest page of a request, as a rule.
  static constexpr Bytes kUsualLargest = 8 * kMiB;
  /// The largest in any case: that of `expandable_segments`, and the stock allocator's segment for
  /// blocks of a few MiB.
  static constexpr Bytes kLargestShared = 20 * kMiB;

  PageSizes(const Stats& stats, const DeviceTraits& traits) : stats_(stats), traits_(traits) {}

  /// `chosen` is the `page_size` setting.
  void choose(std::optional<Bytes> chosen, Bytes budget);
  [[nodiscard]] bool is_chosen() const { return chosen_.has_value(); }
  [[nodiscard]] Bytes smallest() const { return chosen_.value_or(traits_.granularity); }
  [[nodiscard]] Bytes for_request(Bytes size) const;
  /// Zero unless the job has long been adding blocks without freeing any, as when it loads a model
  /// or fills a cache. Such blocks tend to stay, so each may have pages of its own.
  [[nodiscard]] Bytes for_lasting();
  /// For the inside of a live block that is resumed. Zero if its pages should be as they were.
  [[nodiscard]] Bytes for_resumed(Bytes block) const;
  /// For device pages that replace a host page of `size`.
  [[nodiscard]] Bytes for_promoted(Bytes size) const;

 private:
  const Stats& stats_;
  const DeviceTraits& traits_;
  std::optional<Bytes> chosen_;
  Bytes budget_ = kUnlimited;
  std::uint64_t freed_ = 0;  ///< How many large blocks had been freed when a miss last looked,
  std::uint64_t added_ = 0;  ///< and how many had been allocated when that last changed.
};

}  // namespace torch_pool
