#include "pool/private_pools.h"

#include <ranges>

namespace torch_pool {
namespace {

std::string name_of(const PoolId& id) {
  return "private pool (" + std::to_string(id.first) + ", " + std::to_string(id.second) + ")";
}

std::vector<Block*> blocks_in_state(const Space& space, BlockState state) {
  std::vector<Block*> found;
  for (const Area* area : space.areas()) {
    area->for_each_block([&](Block& block) {
      if (block.state == state) found.push_back(&block);
    });
  }
  return found;
}

Space& existing(const ArenaLock& lock, const PoolId& id) {
  Space* space = lock->spaces().find(id);
  if (space == nullptr || id == kMainPool) throw Error(name_of(id) + " does not exist");
  return *space;
}

Space& add_reference(const ArenaLock& lock, const PoolId& id) {
  if (id == kMainPool) throw Error("(0, 0) names the main pool, not a private one");
  Space& space = lock->spaces().private_pool(id);
  ++space.references;
  return space;
}

}  // namespace

void PrivatePools::retain(const PoolId& id, std::shared_ptr<SegmentSource> source) {
  const ArenaLock lock = arena_.lock_unchanging();
  if (source && lock->spaces().find(id) != nullptr) {
    throw Error(name_of(id) + " exists already, so it cannot be given an allocator");
  }
  Space& space = add_reference(lock, id);
  if (source) space.source = std::move(source);
}

void PrivatePools::release(const PoolId& id) {
  ArenaLock lock = arena_.lock();
  Space* space = lock->spaces().find(id);
  if (space == nullptr || !space->is_retained() || --space->references > 0) return;
  space->serves_on_oom = false;
  // A replay may still be running, over blocks that were freed long ago.
  for (const BlockState state : {BlockState::free, BlockState::pending}) {
    for (Block* block : blocks_in_state(*space, state)) block->epoch = order_.timeline.now();
  }
  lock.unlock();
  // Pools released earlier, whose pages have all moved away, would otherwise keep their addresses.
  reclaimer_.release_addresses(
      [](const Area& area) { return !area.space.is_eager() && area.footprint.held == 0; });
  reclaimer_.drop_empty_pools();
}

int PrivatePools::references(const PoolId& id) {
  const ArenaLock lock = arena_.lock();
  const Space* space = lock->spaces().find(id);
  return space != nullptr ? space->references : 0;
}

void PrivatePools::set_serves_on_oom(const PoolId& id, bool serves) {
  const ArenaLock lock = arena_.lock();
  if (serves || lock->spaces().find(id) != nullptr) existing(lock, id).serves_on_oom = serves;
}

void PrivatePools::set_whole_segments(const PoolId& id) {
  const ArenaLock lock = arena_.lock();
  existing(lock, id).whole_segments = true;
}

void PrivatePools::begin_route(const PoolId& id, Routes::Filter filter, Stream current, Tag tag) {
  order_.captures.refresh(current);
  bool captures = true;  // When in doubt.
  order_.driver.attempt(
      [&] { captures = !filter(current) || order_.driver.is_capturing(current); });
  if (captures && arena_.lock()->ledger().held() > 0) {
    // The last chance to learn which pages are idle, and so may move into the graph's pool.
    order_.driver.attempt([&] {
      reclaimer_.collect_pending();
      order_.timeline.record(current);
      order_.timeline.poll();
    });
  }
  Routes::Capture capture =
      captures ? order_.captures.add(current, Captures::Phase::announced) : nullptr;
  const ArenaLock lock = arena_.lock_unchanging();
  Space& space = add_reference(lock, id);
  if (space.tag == nullptr && space.paged.held == 0) space.tag = tag;
  lock->routes().open(space, std::move(filter), std::move(capture));
}

void PrivatePools::end_route(const PoolId& id, std::optional<Stream> current) {
  arena_.lock()->routes().close(id);
  order_.captures.refresh(current);
}

void PrivatePools::note_capture(Stream stream) {
  order_.captures.add(stream, Captures::Phase::begun);
  order_.captures.refresh(stream);
}

std::vector<Address> PrivatePools::live_addresses(const PoolId& id) {
  const ArenaLock lock = arena_.lock();
  std::vector<Address> addresses;
  for (const Block* block : blocks_in_state(existing(lock, id), BlockState::live)) {
    addresses.push_back(block->address);
  }
  return addresses;
}

ArenaLock PrivatePools::lock_without_pending(const PoolId& id, Stream current) {
  order_.captures.refresh(current);
  reclaimer_.collect_pending();
  for (;;) {
    ArenaLock lock = arena_.lock();
    const Space& space = existing(lock, id);
    if (!space.is_retained()) throw Error(name_of(id) + " was released, so it has no checkpoint");
    if (blocks_in_state(space, BlockState::pending).empty()) return lock;
    lock.unlock();
    if (!reclaimer_.drain()) {
      throw Error(name_of(id) + " has frees pending, which cannot finish during a capture");
    }
  }
}

Checkpoint PrivatePools::checkpoint(const PoolId& id, const Caller& caller) {
  const ArenaLock lock = lock_without_pending(id, caller.stream);
  Checkpoint checkpoint{id, {}};
  append_segments(existing(lock, id), checkpoint.segments);
  return checkpoint;
}

Restored PrivatePools::restore(const Checkpoint& checkpoint, const Caller& caller) {
  const PoolId& id = checkpoint.pool;
  // All waiting comes first, so that a failure leaves every block as it was.
  ArenaLock lock = lock_without_pending(id, caller.stream);
  if (std::ranges::any_of(blocks_in_state(existing(lock, id), BlockState::live),
                          [](const Block* block) { return has_uses(*block); })) {
    lock.unlock();
    if (!reclaimer_.drain()) {
      throw Error(name_of(id) + " is used by other streams, and a capture is under way");
    }
    lock = lock_without_pending(id, caller.stream);
  }

  Space& space = existing(lock, id);
  Restored restored;
  for (Block* block : blocks_in_state(space, BlockState::live)) {
    restored.freed.push_back(block->address);
    if (block->attachment) notes_of(*block).uses.clear();
    lock->retire(*lock->extract(block->address), caller.origin);
  }
  // From the top down, so that the free block to cut is always near the start of its range.
  for (const SegmentView& segment : std::views::reverse(checkpoint.segments)) {
    Area& area = space.area(segment.backing, segment.size_class);
    for (const BlockView& view : std::views::reverse(segment.blocks)) {
      if (view.state != BlockState::live) continue;
      Block* free = area.block_at(view.range.start);
      TP_CHECK(free != nullptr, "a retained pool lost memory since its checkpoint");
      const Origin origin{view.stack, {}, {}};
      lock->hand_out(area.take_part(*free, view.range), view.requested, &origin);
      restored.allocated.push_back(view.range.start);
    }
  }
  std::ranges::reverse(restored.allocated);
  return restored;
}

}  // namespace torch_pool
