#include "pinned/pinned_heaps.h"

namespace torch_pool {
namespace {

constexpr Bytes kSmallSegment = 2 * kMiB;
constexpr Bytes kSystemPage = 4 * kKiB;

bool is_whole_segment(const Block* block) { return block->fills_its_range(); }

}  // namespace

Bytes PinnedHeaps::block_size(Bytes requested) {
  return round_up(std::max<Bytes>(requested, 1),
                  requested > kLargestSmallRequest ? kSystemPage : kAlignment);
}

Bytes PinnedHeaps::segment_size(Bytes size) const {
  if (size_class_of(size) == SizeClass::small) return kSmallSegment;
  // An idle segment that is a little too small means that sizes vary. Unpinning it would wait for
  // the device, so it stays. The new one fits its whole group, or batches that keep growing would
  // pin the sum of their sizes.
  for (const std::size_t group : {group_of(size) - 1, group_of(size)}) {
    if (heaps_[group] &&
        std::ranges::any_of(heaps_[group]->free_blocks((size / 2) + 1), is_whole_segment)) {
      return std::bit_ceil(size);
    }
  }
  return size;
}

Block& PinnedHeaps::add_segment(Range segment, Bytes size) {
  std::unique_ptr<Heap>& heap = heaps_[group_of(size)];
  if (!heap) heap = std::make_unique<Heap>();
  return heap->add_segment(segment, Stream{});
}

std::vector<Block*> PinnedHeaps::idle_segments() const {
  std::vector<Block*> found;
  for (const auto& heap : heaps_) {
    if (heap)
      std::ranges::copy_if(heap->free_blocks(), std::back_inserter(found), is_whole_segment);
  }
  return found;
}

Block* PinnedHeaps::block_at(Address address) const {
  for (const auto& heap : heaps_) {
    if (Block* block = heap ? heap->block_at(address) : nullptr) return block;
  }
  return nullptr;
}

}  // namespace torch_pool
