#include "growth/page_sizes.h"

#include <bit>

namespace torch_pool {
namespace {

constexpr Bytes kPagesPerRequest = 4;
/// What pages strand is a share of the pool that falls with their number. So a large pool can
/// afford larger ones, and a small budget needs smaller ones.
constexpr Bytes kLargePool = 8 * kGiB;
constexpr Bytes kLargestInLargePool = 16 * kMiB;
constexpr Bytes kPagesPerBudget = 1024;

constexpr std::uint64_t kBlocksInARow = 8;
/// If such blocks go after all, their pages strand no more than those of `expandable_segments`.
constexpr Bytes kLastingPage = 20 * kMiB;

/// Memory that is taken and given back whole comes in about so many pages, up to the largest size.
constexpr Bytes kPagesPerWhole = 32;
constexpr Bytes kLargestPage = 256 * kMiB;
/// Even those add up in a huge block. Where there is plenty of room, it comes in about so many.
constexpr Bytes kPagesPerHugeBlock = 8;
constexpr Bytes kLargestInHugeBlock = kGiB;
/// What the driver takes to create, map, unmap and release a page, in microseconds.
constexpr double kTimeOfAPage = 81;
constexpr Bytes kRegrowthPerStranded = 8;
constexpr double kCostlyShareOfTime = 0.25;
/// A step strands about four large pages.
constexpr Bytes kPagesInUnusedRoom = 16;
constexpr Bytes kPagesInAllRoom = 256;
/// The largest step is forgotten by this share with each later one.
constexpr Bytes kStepsToForget = 16;

/// Steps are alike once so many in a row have needed what the one before did, to within this share.
constexpr int kRepeatsToBeAlike = 2;
constexpr Bytes kNeedPerDifference = 1024;
/// Their peak is known, so they can do with less margin. Part of it is for small gaps in each
/// layer, which strand as much in any page larger than themselves.
constexpr Bytes kPagesInUnusedRoomIfAlike = 8;
constexpr Bytes kPagesInAllRoomIfAlike = 64;
constexpr Bytes kNeedPerGaps = 64;
constexpr Bytes kLeastForGaps = 64 * kMiB;

/// A power of two of about `size`, or zero if that is no larger than usual.
Bytes large_page(Bytes size) {
  const Bytes page = std::min(std::bit_floor(size), kLargestPage);
  return page > PageSizes::kUsualLargest ? page : 0;
}

}  // namespace

void PageSizes::choose(std::optional<Bytes> chosen, Bytes budget) {
  chosen_ = chosen ? std::optional(round_up(*chosen, traits_.granularity)) : std::nullopt;
  budget_ = budget;
  last_released_ = regrowth_ = largest_step_ = 0;
}

Bytes PageSizes::for_request(Bytes size) const {
  const Bytes held = stats_.held_bytes.all.current + size;
  const bool is_roomy = held >= kLargePool && held <= std::min(budget_, traits_.capacity) / 2;
  const Bytes page =
      std::min({size / kPagesPerRequest, is_roomy ? kLargestInLargePool : kUsualLargest,
                budget_ / kPagesPerBudget});
  return chosen_.value_or(std::max(traits_.granularity, std::bit_floor(page)));
}

Bytes PageSizes::for_lasting() {
  const Tally& blocks = stats_.live_blocks.of(SizeClass::large);
  // The totals may have been reset since.
  if (std::exchange(freed_, blocks.removed()) != blocks.removed() || added_ > blocks.added) {
    added_ = blocks.added;
  }
  const bool is_allowed = !chosen_ && budget_ / kPagesPerBudget >= kUsualLargest;
  return is_allowed && blocks.added - added_ >= kBlocksInARow
             ? round_up(kLastingPage, traits_.granularity)
             : 0;
}

Bytes PageSizes::for_regrowth() const {
  // Batches vary, but a job that grows far beyond its last steps has moved on to something else.
  const bool has_outgrown = stats_.held_bytes.all.current >= after_trim_ + (2 * largest_step_);
  if (chosen_ || regrowth_ == 0 || has_outgrown) return 0;
  // One huge step among small ones must not bring pages as large as a small step.
  const Bytes page = std::min(largest_step_ / kPagesPerWhole, regrowth_ / kPagesPerRequest);
  return large_page(
      std::max(page, std::min(kLargestInLargePool, regrowth_ / kRegrowthPerStranded)));
}

Bytes PageSizes::for_regrowth_within(Bytes room, Bytes size) const {
  return std::max(for_any_step(room, size), for_alike_steps(room, size));
}

Bytes PageSizes::for_any_step(Bytes room, Bytes size) const {
  const Bytes left = surplus(room, size);
  const Bytes most = stats_.held_bytes.all.current + left;
  const Bytes unused = std::min(left, surplus(most, after_trim_ + largest_step_));
  if (unused >= 2 * largest_step_) {
    const Bytes huge = std::bit_floor(std::min(size, regrowth_) / kPagesPerHugeBlock);
    return huge > kLargestPage ? std::min(huge, kLargestInHugeBlock) : for_regrowth();
  }
  // A step may yet be larger than any before it.
  const Bytes safe = most < kLargePool ? kUsualLargest : most / kPagesInAllRoom;
  const Bytes page = std::bit_floor(std::min({for_regrowth(), unused / kPagesInUnusedRoom, safe}));
  return page >= kUsualLargest ? page : 0;
}

Bytes PageSizes::for_alike_steps(Bytes room, Bytes size) const {
  if (repeats_ < kRepeatsToBeAlike) return 0;
  const Bytes most = stats_.held_bytes.all.current + room;
  const Bytes unused = std::min(surplus(room, size), surplus(most, need_));
  const Bytes gaps = std::max(kLeastForGaps, need_ / kNeedPerGaps);
  const Bytes page =
      std::bit_floor(std::min({for_regrowth(), surplus(unused, gaps) / kPagesInUnusedRoomIfAlike,
                               most / kPagesInAllRoomIfAlike}));
  return page > for_request(kLargestPage) ? page : 0;
}

Bytes PageSizes::for_resumed(Bytes block) const {
  return chosen_ ? 0 : large_page(block / kPagesPerRequest);
}

Bytes PageSizes::for_promoted(Bytes size) const {
  return std::min(size, for_request(size * kPagesPerRequest));
}

void PageSizes::note_trim(Bytes released, Bytes need) {
  if (released == 0) return;  // Jobs often empty the cache twice in a row.
  const double work = work_done(stats_);
  const Bytes pages = released / kUsualLargest;
  const bool is_costly = kTimeOfAPage * static_cast<double>(pages) >
                         kCostlyShareOfTime * (work - std::exchange(work_, work));
  regrowth_ = is_costly ? std::min(released, last_released_) : 0;
  largest_step_ = std::max(released, largest_step_ - (largest_step_ / kStepsToForget));
  const bool is_alike = std::max(need, need_) - std::min(need, need_) <= need / kNeedPerDifference;
  repeats_ = is_alike ? std::min(repeats_ + 1, kRepeatsToBeAlike) : 0;
  need_ = need;
  // Blocks that outlive their step may be keeping large pages.
  const Bytes stranded = surplus(stats_.held_bytes.all.current, stats_.active_bytes.all.current);
  if (stranded > regrowth_ / kRegrowthPerStranded) regrowth_ = 0;
  after_trim_ = stats_.held_bytes.all.current;
  last_released_ = is_costly ? released : 0;
}

}  // namespace torch_pool
