#include "pinned/pinned_pool.h"

#include <chrono>

namespace torch_pool {
namespace {

constexpr Bytes kLargestRequest = Bytes{1} << 60U;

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
  const Order order{size, PinnedHeaps::block_size(size), origin};
  Lock lock(mutex_);
  const bool expects_capture = graphs_.expects_capture();
  Block* block = heaps_.best_fit(order.size);
  // Splitting a much larger block wastes it, if one that fits better has finished its copy.
  const bool is_hit = block != nullptr && (order.size <= kLargestSmallRequest ||
                                           block->size <= order.size + (order.size / 4));
  if (is_hit) hand_out(*block, order);
  lock.unlock();
  if (!is_hit) block = &serve_miss(order);
  if (expects_capture) [[unlikely]] {
    const Use use = surroundings_.current_stream();
    if (is_captured(use)) {
      lock.lock();
      graphs_.hold(*block, *use.driver);
    }
  }
  return block->address;
}

Block& PinnedPool::hand_out(Block& block, const Order& order) {
  block.heap->take(block, order.size);
  block.requested = order.requested;
  live_.insert(block.address, block);
  stats_.active_blocks.add(1);
  stats_.active_bytes.add(order.size);
  if (history_.is_active()) [[unlikely]] {
    if (order.origin != nullptr) notes_of(block).stack = order.origin->stack;
    log(Action::allocate, {block.address, order.requested}, order.origin);
  }
  return block;
}

Block& PinnedPool::serve_miss(const Order& order) {
  collect_pending();
  Lock lock(mutex_);
  if (Block* block = heaps_.best_fit(order.size)) return hand_out(*block, order);
  const Bytes wanted = heaps_.segment_size(order.size);
  lock.unlock();
  try {
    return add_segment(wanted, order);
  } catch (const Exhausted&) {
    lock.lock();
    if (Block* block = heaps_.any_fit(order.size)) return hand_out(*block, order);
    lock.unlock();
  }
  // Only a host that is full is worth a wait for the device.
  pending_.wait_for_all();
  trim();
  return add_segment(std::max(order.size, kLargestSmallRequest), order);
}

Block& PinnedPool::add_segment(Bytes size, const Order& order) {
  std::unique_ptr<PinnedBuffer> buffer;
  const std::int64_t time = microseconds_of(
      [&] { buffer = std::make_unique<PinnedBuffer>(surroundings_.driver(), size); });
  const Range range = buffer->range();
  const Lock lock(mutex_);
  segments_.emplace(range.start, std::move(buffer));
  add_duration(stats_.pinning, time);
  stats_.segments.add(1);
  stats_.held_bytes.add(size);
  log(Action::segment_allocate, range);
  return hand_out(heaps_.add_segment(range, order.size), order);
}

bool PinnedPool::free(Address address, const Origin* origin) {
  Lock lock(mutex_);
  Block* block = live_.extract(address);
  if (block == nullptr) return false;
  log(Action::free_requested, {address, block->requested}, origin);
  block->state = BlockState::pending;
  if (graphs_.holds(*block)) return true;
  if (!has_uses(*block)) {
    make_free(*block);
    return true;
  }
  lock.unlock();
  pending_.add(*block, notes_of(*block).uses);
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
  if (pending_.empty()) return;
  pending_.poll();
  const Lock lock(mutex_);
  for (Block* block : pending_.take_finished()) make_free(*block);
}

/// Says yes when in doubt.
bool PinnedPool::is_captured(const Use& use) {
  bool captured = true;
  use.driver->attempt([&] { captured = use.driver->is_capturing(use.stream); });
  return captured;
}

bool PinnedPool::record_use(Address address, const Use& use) {
  pending_.catch_up_on(use);
  Lock lock(mutex_);
  bool captured = false;
  if (graphs_.expects_capture()) [[unlikely]] {
    lock.unlock();
    captured = is_captured(use);
    lock.lock();
  }
  Block* block = live_.find(address);
  if (block == nullptr) block = heaps_.block_at(address);
  if (block == nullptr || block->state != BlockState::live) return false;
  captured ? graphs_.hold(*block, *use.driver) : add_use(*block, use);
  return true;
}

void PinnedPool::trim() {
  take_back_from_graphs();
  collect_pending();
  pending_.wait_for_put_off();
  collect_pending();
  std::vector<std::unique_ptr<PinnedBuffer>> idle;
  Lock lock(mutex_);
  for (Block* segment : heaps_.idle_segments()) {
    const Range range = segment->range();
    idle.push_back(std::move(segments_.extract(range.start).mapped()));
    segment->heap->remove_range(*segment);
    stats_.segments.remove(1);
    stats_.held_bytes.remove(range.size);
    log(Action::segment_free, range);
  }
  for (std::unique_ptr<PinnedBuffer>& buffer : idle) {
    lock.unlock();
    const std::int64_t time = microseconds_of([&] { buffer.reset(); });
    lock.lock();
    add_duration(stats_.unpinning, time);
  }
}

void PinnedPool::take_back_from_graphs() {
  Lock lock(mutex_);
  const GraphHolds::Released released = graphs_.take_released();
  lock.unlock();
  for (StreamCalls* device : released.devices) device->insist([&] { device->synchronize(); });
  for (Block* block : released.blocks) {
    pending_.add(*block, has_uses(*block) ? notes_of(*block).uses : std::vector<Use>{});
  }
}

void PinnedPool::begin_capture(const PoolId& id) {
  const Use origin = surroundings_.current_stream();
  const bool is_nested = is_captured(origin);
  const Lock lock(mutex_);
  if (!is_nested) graphs_.forget_captures_on(origin);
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
