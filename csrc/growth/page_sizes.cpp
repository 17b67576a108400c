#include "growth/page_sizes.h"

#include <bit>
#include <utility>

namespace torch_pool {
namespace {

constexpr Bytes kPagesPerRequest = 4;
/// What pages strand is a share of the pool that falls with their number. So a large pool, or a
/// huge request, can afford larger ones, and a small budget needs smaller ones.
constexpr Bytes kLargePool = 8 * kGiB;
constexpr Bytes kHugeRequest = kGiB;
constexpr Bytes kLargestInLargePool = 16 * kMiB;
constexpr Bytes kPagesPerBudget = 1024;

constexpr std::uint64_t kBlocksInARow = 8;
/// Inside a block that a region keeps through its pauses.
constexpr Bytes kLargestResumed = 256 * kMiB;

}  // namespace

void PageSizes::choose(std::optional<Bytes> chosen, Bytes budget) {
  chosen_ = chosen ? std::optional(round_up(*chosen, traits_.granularity)) : std::nullopt;
  budget_ = budget;
}

Bytes PageSizes::for_request(Bytes size) const {
  const Bytes held = stats_.held_bytes.all.current + size;
  const bool is_roomy = (held >= kLargePool || size >= kHugeRequest) &&
                        held <= std::min(budget_, traits_.capacity) / 2;
  const Bytes page =
      std::min({size / kPagesPerRequest, is_roomy ? kLargestInLargePool : kUsualLargest,
                budget_ / kPagesPerBudget});
  return chosen_.value_or(std::max(traits_.granularity, std::bit_floor(page)));
}

Bytes PageSizes::for_lasting() {
  const Tally& blocks = stats_.live_blocks.of(SizeClass::large);
  if (std::exchange(freed_, blocks.ever_removed()) != blocks.ever_removed()) {
    added_ = blocks.ever_added;
  }
  const bool is_allowed = !chosen_ && budget_ / kPagesPerBudget >= kUsualLargest;
  return is_allowed && blocks.ever_added - added_ >= kBlocksInARow
             ? round_up(kLargestShared, traits_.granularity)
             : 0;
}

Bytes PageSizes::for_resumed(Bytes block) const {
  const Bytes page = std::min(std::bit_floor(block / kPagesPerRequest), kLargestResumed);
  return !chosen_ && page > kUsualLargest ? page : 0;
}

Bytes PageSizes::for_promoted(Bytes size) const {
  return std::min(size, for_request(size * kPagesPerRequest));
}

}  // namespace torch_pool
