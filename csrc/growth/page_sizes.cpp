#include "growth/page_sizes.h"

#include <bit>
#include <utility>

namespace torch_pool {
namespace {

struct PageSizeTuning {
  /// A request gets at least this many pages, so that little is stranded at its ends.
  Bytes pages_per_request = 4;
  /// What pages strand is a share of the pool that falls with their number. So a large pool, or a
  /// huge request, can afford larger ones, and a small budget needs smaller ones.
  Bytes large_pool = 8 * kGiB, huge_request = kGiB, largest_in_large_pool = 16 * kMiB;
  Bytes pages_per_budget = 1024;
  /// Pages made early are still there at the peak, so a huge request needs this much room ahead.
  Bytes limit_per_huge = 8;
  /// So many large blocks with no free in between are a model that loads, or a cache that fills.
  std::uint64_t blocks_in_a_row = 8;
  /// A block that a region keeps through its pauses strands nothing, so only the copy limits this.
  Bytes largest_resumed = 256 * kMiB;
};
constexpr PageSizeTuning kPages;

}  // namespace

void PageSizes::choose(std::optional<Bytes> chosen, Bytes budget) {
  chosen_ = chosen ? std::optional(round_up(*chosen, traits_.granularity)) : std::nullopt;
  budget_ = budget;
}

Bytes PageSizes::for_request(Bytes size) const {
  const Bytes held = stats_.held_bytes.all.current + size;
  const Bytes limit = std::min(budget_, traits_.capacity);
  const bool is_roomy = held >= kPages.large_pool
                            ? held <= limit / 2
                            : size >= kPages.huge_request && held <= limit / kPages.limit_per_huge;
  const Bytes page = std::min({size / kPages.pages_per_request,
                               is_roomy ? kPages.largest_in_large_pool : kUsualLargest,
                               budget_ / kPages.pages_per_budget});
  return chosen_.value_or(std::max(traits_.granularity, std::bit_floor(page)));
}

Bytes PageSizes::for_lasting() {
  const Tally& blocks = stats_.live_blocks.of(SizeClass::large);
  if (std::exchange(freed_, blocks.ever_removed()) != blocks.ever_removed()) {
    added_ = blocks.ever_added;
  }
  const bool is_allowed = !chosen_ && budget_ / kPages.pages_per_budget >= kUsualLargest;
  return is_allowed && blocks.ever_added - added_ >= kPages.blocks_in_a_row
             ? round_up(kLargestShared, traits_.granularity)
             : 0;
}

Bytes PageSizes::for_resumed(Bytes block) const {
  const Bytes page =
      std::min(std::bit_floor(block / kPages.pages_per_request), kPages.largest_resumed);
  return !chosen_ && page > kUsualLargest ? page : 0;
}

Bytes PageSizes::for_promoted(Bytes size) const {
  return std::min(size, for_request(size * kPages.pages_per_request));
}

}  // namespace torch_pool
