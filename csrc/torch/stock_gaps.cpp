#include "torch/stock_gaps.h"

#include <c10/core/AllocatorConfig.h>

namespace torch_pool {
namespace {

/// Adds one segment, and returns its free bytes.
Bytes copy_segment(const caching::SegmentInfo& segment, Heap& heap) {
  Block* rest = &heap.add_segment({Address{segment.address}, segment.total_size},
                                  from_pointer<Stream>(segment.stream));
  Address at{segment.address};
  for (const caching::BlockInfo& block : segment.blocks) {
    if (block.active) rest = heap.take_part(*rest, {at, block.size}).after;
    at = at + block.size;
  }
  return segment.total_size - segment.active_size;
}

/// Whether the stock allocator cuts a request from a free block, and does not hand out all of it.
bool is_split(Bytes block, Bytes request) {
  return request <= kLargestSmallRequest || block - request > kLargestSmallRequest ||
         c10::CachingAllocator::AcceleratorAllocatorConfig::use_expandable_segments();
}

}  // namespace

void StockGaps::read(caching::CUDAAllocator& stock, c10::DeviceIndex device) {
  const std::uint64_t entries = copy_under(mutex_, entries_);
  auto heaps = std::make_unique<Heaps>();
  std::array<Bytes, 2> totals{};
  bool has_mapped_pages = false;
  for (const caching::SegmentInfo& segment : stock.snapshot(kMainPool, false).segments) {
    if (segment.device != device || segment.owner_private_pool_id != kMainPool) continue;
    const auto index =
        static_cast<std::size_t>(segment.is_large ? SizeClass::large : SizeClass::small);
    totals.at(index) += copy_segment(segment, heaps->at(index));
    has_mapped_pages = has_mapped_pages || segment.is_expandable;
  }
  const std::scoped_lock lock(mutex_);
  if (entries != entries_) return;  // Another thread has changed the segments meanwhile.
  heaps_ = std::move(heaps);
  has_mapped_pages_ = has_mapped_pages;
  std::ranges::copy(totals, totals_.begin());
  is_outdated_ = false;
}

void StockGaps::follow(const caching::TraceEntry& entry) {
  using Entry = caching::TraceEntry;
  const bool changes_nothing = entry.action_ == Entry::SNAPSHOT ||
                               entry.action_ == Entry::FREE_REQUESTED ||
                               entry.mempool_ != kMainPool;
  if (changes_nothing) return;
  const std::scoped_lock lock(mutex_);
  ++entries_;
  is_outdated_ = is_outdated_ || !apply(entry);
}

bool StockGaps::apply(const caching::TraceEntry& entry) {
  const std::size_t index = index_of(entry.size_);
  Heap& heap = heaps_->at(index);
  Block* block = heap.block_at(Address{entry.addr_});
  if (block == nullptr || raw(block->address) != entry.addr_) return false;
  if (entry.action_ == caching::TraceEntry::FREE_COMPLETED && block->is_used()) {
    totals_.at(index) += block->size;
    heap.give_back(*block);
    return true;
  }
  const Bytes size = block_size(entry.size_);
  if (entry.action_ != caching::TraceEntry::ALLOC || !block->is_free() || block->size < size) {
    return false;
  }
  heap.take(*block, is_split(block->size, size) ? size : block->size);
  totals_.at(index) -= block->size;
  return true;
}

bool StockGaps::fits(const Request& request, Bytes below) {
  const bool wants_plain =
      request.backing == Backing::plain || request.plain_for == PlainFor::all_but_regions;
  const std::scoped_lock lock(mutex_);
  if (is_outdated_ || (wants_plain && has_mapped_pages_)) return false;
  const Block* gap =
      heaps_->at(index_of(request.size)).best_fit(block_size(request.size), request.caller.stream);
  return gap != nullptr && gap->size < below && !gap->fills_its_range();
}

}  // namespace torch_pool
