// Private pools: their lives, the routes into them, and their checkpoints.

#include <ranges>

#include "pool/pool.h"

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

}  // namespace

Space& Pool::retain(const PoolId& id) {
  if (id == kMainPool) throw Error("(0, 0) names the main pool, not a private one");
  std::shared_ptr<Space>& space = spaces_[id];
  if (!space) space = std::make_shared<Space>(id, Role::private_pool);
  ++space->references;
  return *space;
}

Space& Pool::private_pool(const PoolId& id) const {
  const auto found = spaces_.find(id);
  if (found == spaces_.end() || id == kMainPool) throw Error(name_of(id) + " does not exist");
  return *found->second;
}

void Pool::retain_pool(const PoolId& id, std::shared_ptr<SegmentSource> source) {
  const Lock lock(mutex_);
  if (source && spaces_.contains(id)) {
    throw Error(name_of(id) + " exists already, so it cannot be given an allocator");
  }
  Space& space = retain(id);
  if (source) space.source = std::move(source);
}

void Pool::release_pool(const PoolId& id) {
  std::vector<std::shared_ptr<Space>> empty;  // Their allocators are destroyed without the lock.
  const Lock lock(mutex_);
  const auto found = spaces_.find(id);
  if (found == spaces_.end() || !found->second->is_pinned()) return;
  Space& space = *found->second;
  if (--space.references > 0) return;
  space.lends_on_oom = false;
  // A replay may still be running, over blocks that were freed long ago.
  for (const BlockState state : {BlockState::free, BlockState::pending}) {
    for (Block* block : blocks_in_state(space, state)) block->epoch = timeline_.now();
  }
  // Pools released earlier, whose pages have all moved away, would otherwise keep their addresses.
  for (Area* area : unpinned_areas(Backing::paged)) {
    if (!area->space.is_eager() && area->footprint.held == 0) release_addresses(*area);
  }
  empty = take_empty_pools();
}

int Pool::pool_references(const PoolId& id) {
  const Lock lock(mutex_);
  const auto found = spaces_.find(id);
  return found == spaces_.end() ? 0 : found->second->references;
}

void Pool::set_lends_on_oom(const PoolId& id, bool lends) {
  const Lock lock(mutex_);
  if (lends || spaces_.contains(id)) private_pool(id).lends_on_oom = lends;
}

void Pool::set_whole_segments(const PoolId& id) {
  const Lock lock(mutex_);
  private_pool(id).whole_segments = true;
}

void Pool::begin_route(const PoolId& id, Routes::Filter filter, Stream current, Tag tag) {
  const Lock lock(mutex_);
  const CaptureGate::State others = routes_.assess();
  gate_->set(others);
  // The last chance to learn which pages are idle before the route makes that unsafe.
  attempt([&] {
    if (stats_.held_bytes.all.current == 0 || driver_->is_capturing(current)) return;
    collect_pending(Need::essential);
    timeline_.record(Need::optional);
    timeline_.poll(Need::optional);
  });
  Space& space = retain(id);
  if (space.tag == nullptr && space.paged.held == 0) space.tag = tag;
  const CaptureGate::State own = routes_.open(space, std::move(filter), current);
  gate_->set(std::max(others, own));
}

void Pool::end_route(const PoolId& id) {
  const Lock lock(mutex_);
  routes_.close(id);
  gate_->set(routes_.assess());
  if (owed_ > 0) start_repaying(Stream{});
}

void Pool::note_capture(Stream stream) {
  const Lock lock(mutex_);
  routes_.watch(stream);
  gate_->set(routes_.assess());
}

bool Pool::is_capturing() {
  if (gate_->allows(Need::essential)) return false;
  const Lock lock(mutex_);
  gate_->set(routes_.assess());
  return !gate_->allows(Need::essential);
}

std::vector<Address> Pool::live_addresses(const PoolId& id) {
  const Lock lock(mutex_);
  std::vector<Address> addresses;
  for (const Block* block : blocks_in_state(private_pool(id), BlockState::live)) {
    addresses.push_back(block->address);
  }
  return addresses;
}

/// Waits until no block of `space` is pending.
void Pool::settle(Lock& lock, const Space& space, Stream asking) {
  gate_->set(routes_.assess());
  while (!blocks_in_state(space, BlockState::pending).empty()) {
    if (!drain(lock, asking, Need::essential)) {
      throw Error(name_of(space.id) + " has frees pending, which cannot finish during a capture");
    }
  }
}

Checkpoint Pool::checkpoint(const PoolId& id, const Caller& caller) {
  Lock lock(mutex_);
  const std::shared_ptr<Space> space = private_pool(id).shared_from_this();
  if (!space->is_pinned()) throw Error(name_of(id) + " was released, so it has no checkpoint");
  settle(lock, *space, caller.stream);
  Checkpoint checkpoint{id, {}};
  append_segments(*space, checkpoint.segments);
  return checkpoint;
}

Restored Pool::restore(const Checkpoint& checkpoint, const Caller& caller) {
  Lock lock(mutex_);
  const std::shared_ptr<Space> space = private_pool(checkpoint.pool).shared_from_this();
  if (!space->is_pinned()) throw Error(name_of(space->id) + " was released since its checkpoint");
  // All waiting comes first, so that a failure leaves every block as it was.
  const auto has_uses = [](const Block* block) {
    return block->attachment && !find_notes(*block)->uses.empty();
  };
  if (std::ranges::any_of(blocks_in_state(*space, BlockState::live), has_uses) &&
      !drain(lock, caller.stream, Need::essential)) {
    throw Error(name_of(space->id) + " is used by other streams, and a capture is under way");
  }
  settle(lock, *space, caller.stream);

  Restored restored;
  for (Block* block : blocks_in_state(*space, BlockState::live)) {
    restored.freed.push_back(block->address);
    if (block->attachment) notes_of(*block).uses.clear();
    retire(*live_.extract(block->address), caller.origin);
  }
  // From the top down, so that the free block to cut is always near the start of its range.
  for (const SegmentView& segment : std::views::reverse(checkpoint.segments)) {
    Area& area = space->area(segment.backing, segment.size_class);
    for (const BlockView& view : std::views::reverse(segment.blocks)) {
      if (view.state != BlockState::live) continue;
      Block* free = area.block_at(view.range.start);
      TP_CHECK(free != nullptr, "a pinned pool lost memory since its checkpoint");
      const Origin origin{view.stack, {}, {}};
      hand_out(area.take_part(*free, view.range), view.requested, &origin);
      restored.allocated.push_back(view.range.start);
    }
  }
  std::ranges::reverse(restored.allocated);
  return restored;
}

}  // namespace torch_pool
