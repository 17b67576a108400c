#include "pinned/pinned_pool.h"

#include <bit>
#include <chrono>

namespace torch_pool {
namespace {

constexpr Bytes kSmallSegment = 2 * kMiB;
constexpr Bytes kSystemPage = 4 * kKiB;
constexpr Bytes kLargestRequest = Bytes{1} << 60U;

/// The next of four sizes between one power of two and the next.
Bytes with_room_to_grow(Bytes size) { return round_up(size, std::bit_floor(size) / 4); }

template <typename Call>
std::int64_t microseconds_of(const Call& call) {
  using namespace std::chrono;
  const steady_clock::time_point start = steady_clock::now();
  call();
  return duration_cast<microseconds>(steady_clock::now() - start).count();
}

void add_duration(Durations& durations, std::int64_t time) {
  durations = {durations.total + time, durations.count + 1, std::max(durations.longest, time),
               durations.shortest == 0 ? time : std::min(durations.shortest, time)};
}

}  // namespace

Address PinnedPool::allocate(Bytes size, const Origin* origin) {
  if (size > kLargestRequest) {
    throw PinnedBuffer::lack_of_host_memory("pin", size, read_host_memory().free);
  }
  const Bytes rounded = round_up(std::max<Bytes>(size, 1), kAlignment);
  Heap& heap = heap_for(rounded);
  Lock lock(mutex_);
  Block* block = heap.best_fit(rounded, Stream{});
  // Splitting a much larger block wastes it, if one that fits better has finished its copy.
  if (block == nullptr ||
      (rounded > kLargestSmallRequest && block->size > rounded + (rounded / 4))) {
    block = &serve_miss(lock, heap, rounded);
  }
  heap.take(*block, rounded);
  block->requested = size;
  live_.insert(block->address, *block);
  stats_.active_blocks.add(1);
  stats_.active_bytes.add(rounded);
  peak_active_ = std::max(peak_active_, stats_.active_bytes.current);
  if (history_.is_active()) [[unlikely]] {
    if (origin != nullptr) notes_of(*block).stack = origin->stack;
    log(Action::allocate, {block->address, size}, origin);
  }
  if (graphs_.expects_capture()) [[unlikely]] {
    lock.unlock();
    const Use use = surroundings_.current_stream();
    lock.lock();
    graphs_.hold_if_captured(*block, use);
  }
  return block->address;
}

Block& PinnedPool::serve_miss(Lock& lock, Heap& heap, Bytes size) {
  collect_pending();
  if (Block* block = heap.best_fit(size, Stream{})) return *block;
  if (size_class_of(size) == SizeClass::small) return add_segment(lock, heap, kSmallSegment);
  // Idle segments that are all too small mean that sizes vary. Without a margin and a bound, a job
  // whose batches keep growing would pin every one of them.
  const std::vector<Block*> outgrown = idle_segments(heap);
  const Bytes wanted = round_up(outgrown.empty() ? size : with_room_to_grow(size), kSystemPage);
  const Bytes peak = std::max(peak_active_, stats_.active_bytes.current + size);
  for (Block* segment : outgrown) {
    if (graphs_.expects_capture() || stats_.held_bytes.current + wanted <= peak + (peak / 2)) break;
    release(*segment);
  }
  try {
    return add_segment(lock, heap, wanted);
  } catch (const Exhausted&) {
    if (graphs_.expects_capture()) throw;
    for (Block* segment : idle_segments(heap)) release(*segment);
    return add_segment(lock, heap, round_up(size, kSystemPage));
  }
}

Block& PinnedPool::add_segment(Lock& lock, Heap& heap, Bytes size) {
  std::unique_ptr<PinnedBuffer> buffer;
  const std::int64_t time = microseconds_of([&] {
    const Unlocked unlocked(lock);
    buffer = std::make_unique<PinnedBuffer>(surroundings_.driver(), size);
  });
  const Range range = buffer->range();
  segments_.emplace(range.start, std::move(buffer));
  add_duration(stats_.pinning, time);
  stats_.segments.add(1);
  stats_.held_bytes.add(size);
  log(Action::segment_allocate, range);
  return heap.add_segment(range, Stream{});
}

bool PinnedPool::free(Address address, const Origin* origin) {
  const Lock lock(mutex_);
  Block* block = live_.extract(address);
  if (block == nullptr) return false;
  log(Action::free_requested, {address, block->requested}, origin);
  block->state = BlockState::pending;
  if (graphs_.holds(*block)) return true;
  if (block->attachment && !notes_of(*block).uses.empty()) {
    pending_.add(*block, notes_of(*block).uses, PendingFrees::Events::record);
  } else {
    make_free(*block);
  }
  return true;
}

void PinnedPool::make_free(Block& block) {
  log(Action::free_completed, {block.address, block.requested});
  stats_.active_blocks.remove(1);
  stats_.active_bytes.remove(block.size);
  block.attachment.reset();
  block.heap->give_back(block);
}

void PinnedPool::collect_pending() {
  if (pending_.empty() || graphs_.is_capturing()) return;
  pending_.collect([this](Block& block) { make_free(block); });
}

bool PinnedPool::record_use(Address address, const Use& use) {
  const Lock lock(mutex_);
  Block* block = live_block_around(address);
  if (block == nullptr) return false;
  if (graphs_.hold_if_captured(*block, use)) return true;
  std::vector<Use>& uses = notes_of(*block).uses;
  if (std::ranges::count(uses, use) == 0) uses.push_back(use);
  return true;
}

Block* PinnedPool::live_block_around(Address address) const {
  if (Block* block = live_.find(address)) return block;
  for (const Heap& heap : heaps_) {
    Block* block = heap.block_at(address);
    if (block != nullptr && block->state == BlockState::live) return block;
  }
  return nullptr;
}

void PinnedPool::trim() {
  const Lock lock(mutex_);
  if (graphs_.is_capturing()) return;
  for (Block* block : graphs_.take_released()) {
    pending_.add(*block, notes_of(*block).uses, PendingFrees::Events::record);
  }
  collect_pending();
  for (const Heap& heap : heaps_) {
    for (Block* segment : idle_segments(heap)) release(*segment);
  }
  peak_active_ = stats_.active_bytes.current;
}

/// Smallest first.
std::vector<Block*> PinnedPool::idle_segments(const Heap& heap) {
  std::vector<Block*> blocks = heap.free_blocks();
  std::erase_if(blocks, [](const Block* block) { return !block->fills_its_range(); });
  return blocks;
}

// Under the lock, so that no capture begins while the driver waits for the device.
void PinnedPool::release(Block& segment) {
  const Range range = segment.range();
  segment.heap->remove_range(segment);
  add_duration(stats_.unpinning, microseconds_of([&] { segments_.erase(range.start); }));
  stats_.segments.remove(1);
  stats_.held_bytes.remove(range.size);
  log(Action::segment_free, range);
}

void PinnedPool::begin_capture(const PoolId& id) {
  const Use origin = surroundings_.current_stream();
  const Lock lock(mutex_);
  attempt([&] { collect_pending(); });
  graphs_.begin(id, origin);
}

void PinnedPool::end_capture(const PoolId& id) {
  const Lock lock(mutex_);
  graphs_.end(id);
}

void PinnedPool::release_graph(const PoolId& id) {
  const Lock lock(mutex_);
  graphs_.release(id);
}

}  // namespace torch_pool
