#include "growth/page_sizes.h"

#include <bit>

namespace torch_pool {
namespace {

constexpr Bytes kPagesPerRequest = 4;
/// Memory that is taken and given back whole comes in about so many pages, up to the largest size.
constexpr Bytes kPagesPerWhole = 32;
constexpr Bytes kLargestPage = 256 * kMiB;
/// What the driver takes to create, map, unmap and release a page, in microseconds.
constexpr double kTimeOfAPage = 81;
constexpr Bytes kRegrowthPerStranded = 8;
constexpr double kCostlyShareOfTime = 0.25;

/// A power of two of about `size`, or zero if that is no larger than usual.
Bytes large_page(Bytes size) {
  const Bytes page = std::min(std::bit_floor(size), kLargestPage);
  return page > PageSizes::kUsualLargest ? page : 0;
}

}  // namespace

void PageSizes::choose(std::optional<Bytes> chosen) {
  chosen_ = chosen ? std::optional(round_up(*chosen, granularity_)) : std::nullopt;
  last_released_ = regrowth_ = 0;
}

Bytes PageSizes::for_request(Bytes size) const {
  return chosen_.value_or(
      std::max(granularity_, std::min(std::bit_floor(size / kPagesPerRequest), kUsualLargest)));
}

Bytes PageSizes::for_regrowth() const {
  // Batches vary, but a job that grows far beyond its last steps has moved on to something else.
  const bool has_outgrown = stats_.held_bytes.all.current >= after_trim_ + (2 * regrowth_);
  return chosen_ || has_outgrown ? 0 : large_page(regrowth_ / kPagesPerWhole);
}

Bytes PageSizes::for_resumed(Bytes block) const {
  return chosen_ ? 0 : large_page(block / kPagesPerRequest);
}

void PageSizes::note_trim(Bytes released) {
  if (released == 0) return;  // Jobs often empty the cache twice in a row.
  const double work = work_done(stats_);
  const Bytes pages = released / kUsualLargest;
  const bool is_costly = kTimeOfAPage * static_cast<double>(pages) >
                         kCostlyShareOfTime * (work - std::exchange(work_, work));
  regrowth_ = is_costly ? std::min(released, last_released_) : 0;
  // Blocks that outlive their step may be keeping large pages.
  const Bytes stranded = surplus(stats_.held_bytes.all.current, stats_.active_bytes.all.current);
  if (stranded > regrowth_ / kRegrowthPerStranded) regrowth_ = 0;
  after_trim_ = stats_.held_bytes.all.current;
  last_released_ = is_costly ? released : 0;
}

}  // namespace torch_pool
