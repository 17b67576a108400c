// The paths that a steady state takes: no driver call, no `malloc`, no clock.
//
// `allocate` and `free` are flattened, so whatever they call off that path is marked `noinline`.

#include "pool/pool.h"

namespace torch_pool {
namespace {

Bytes block_size(Bytes requested) { return round_up(std::max<Bytes>(requested, 1), kAlignment); }

}  // namespace

Pool::Pool(std::shared_ptr<Driver> driver, const Settings& settings, Hooks hooks)
    : driver_(std::move(driver)),
      traits_(driver_->traits()),
      routes_(*driver_),
      timeline_({driver_, gate_}, stats_.activity),
      pages_(*driver_, stats_.activity),
      hooks_(std::move(hooks)) {
  main_ = (spaces_[kMainPool] = std::make_shared<Space>(kMainPool, Role::main)).get();
  spill_ = (spaces_[kSpillPool] = std::make_shared<Space>(kMainPool, Role::spill)).get();
  apply(settings);
}

inline Area& Pool::area_for(const Request& request, Bytes size) {
  Space* space = main_;
  Backing backing = paging_ ? request.backing : Backing::plain;
  if (request.region != nullptr) [[unlikely]] {
    space = &region(request.region);
  }
  if (!routes_.empty()) [[unlikely]] {
    if (Space* routed = routes_.find(request.caller.stream)) space = routed;
    if (space->source || space->whole_segments) backing = Backing::plain;
  }
  if (space->is_paused()) [[unlikely]] {
    require_running(*space);
  }
  return space->area(backing, size_class_of(size));
}

[[gnu::flatten]] Receipt Pool::allocate(const Request& request) {
  Lock lock(mutex_);
  if (request.size > traits_.address_budget) [[unlikely]] {
    fail(request.size, request.caller);
  }
  const Bytes size = block_size(request.size);
  Area& area = area_for(request, size);
  Block* block = area.best_fit(size, request.caller.stream);
  if (block == nullptr) [[unlikely]] {
    return allocate_on_miss(lock, area, size, request);
  }
  area.take(*block, area.space.whole_segments ? block->size : size);
  return hand_out(*block, request.size, request.caller.origin);
}

Receipt Pool::allocate_at(Address address, const Request& request) {
  const Lock lock(mutex_);
  const Range wanted{address, block_size(std::min(request.size, traits_.address_budget))};
  for (Area* area : area_for(request, wanted.size).space.areas()) {
    Block* block = area->block_at(address);
    if (block != nullptr && block->is_free() && stream_of(*block) == request.caller.stream &&
        block->range().contains(wanted) && raw(address) % kAlignment == 0) {
      return hand_out(area->take_part(*block, wanted), request.size, request.caller.origin);
    }
  }
  throw Error("cannot allocate " + format_size(request.size) + " at " + format_address(address) +
              ": the address must be a multiple of 512, in memory that is free on the current"
              " stream and in the current pool");
}

Receipt Pool::hand_out(Block& block, Bytes requested, const Origin* origin) {
  const Area& area = area_of(block);
  const Bytes size = block.size;
  const SizeClass kind = area.size_class;
  block.requested = requested;
  live_.insert(block.address, block);
  area.footprint.used += size;
  area.footprint.peak_used = std::max(area.footprint.peak_used, area.footprint.used);
  stats_.live_blocks.add(kind, 1);
  stats_.live_bytes.add(kind, size);
  stats_.active_blocks.add(kind, 1);
  stats_.active_bytes.add(kind, size);
  stats_.requested_bytes.add(kind, requested);
  recent_peak_ = std::max(recent_peak_, stats_.live_bytes.all.current);
  if (stats_.active_bytes.all.current >= band_.high) [[unlikely]] {
    band_ = watcher_(stats_.active_bytes.all.current);
  }
  if (journal_) [[unlikely]] {
    journal_->allocated(block.address, requested, stream_of(block));
  }
  if (history_.is_active()) [[unlikely]] {
    if (origin != nullptr && origin->stack) notes_of(block).stack = origin->stack;
    log(Action::allocate, block, origin);
  }
  return {block.range(), stats_.live_bytes.all.current, stats_.held_bytes.all.current};
}

[[gnu::flatten]] std::optional<Receipt> Pool::free(Address address, const Origin* origin) {
  const Lock lock(mutex_);
  Block* block = live_.extract(address);
  if (block == nullptr) return std::nullopt;
  const Range range = block->range();
  const Lane* lane = block->lane;
  const bool spilled = &area_of(*block).space == spill_;
  retire(*block, origin);
  if (spilled) [[unlikely]] {
    note_spilled_free(lane->stream);
  }
  if (owed_ > 0) [[unlikely]] {
    start_repaying(lane->stream);
  }
  return Receipt{range, stats_.live_bytes.all.current, stats_.held_bytes.all.current};
}

void Pool::retire(Block& block, const Origin* origin) {
  const SizeClass kind = area_of(block).size_class;
  stats_.live_blocks.remove(kind, 1);
  stats_.live_bytes.remove(kind, block.size);
  block.epoch = timeline_.now();
  if (journal_) [[unlikely]] {
    journal_->freed(block.address);
  }
  if (block.attachment || history_.is_active()) [[unlikely]] {
    retire_with_notes(block, origin);
  } else {
    make_free(block);
  }
}

void Pool::retire_with_notes(Block& block, const Origin* origin) {
  log(Action::free_requested, block, origin);
  if (!block.attachment || notes_of(block).uses.empty()) {
    log(Action::free_completed, block, origin);
    block.attachment.reset();
    make_free(block);
    return;
  }
  using Events = PendingFrees::Events;
  block.state = BlockState::pending;
  stats_.pending_bytes.add(block.size);
  pending_.add(block, std::exchange(notes_of(block).uses, {}),
               gate_->allows(Need::optional) ? Events::record : Events::put_off);
}

void Pool::finish_pending(Block& block) {
  stats_.pending_bytes.remove(block.size);
  log(Action::free_completed, block, nullptr);
  block.attachment.reset();
  make_free(block);
}

void Pool::make_free(Block& block) {
  Area& area = area_of(block);
  area.footprint.used -= block.size;
  stats_.active_blocks.remove(area.size_class, 1);
  stats_.active_bytes.remove(area.size_class, block.size);
  stats_.requested_bytes.remove(area.size_class, block.requested);
  area.give_back(block);
  if (stats_.active_bytes.all.current < band_.low) [[unlikely]] {
    band_ = watcher_(stats_.active_bytes.all.current);
  }
}

bool Pool::record_stream(Address address, Driver& device, Stream stream) {
  const Lock lock(mutex_);
  Block* block = live_.find(address);
  if (block != nullptr) note_use(*block, device, stream);
  return block != nullptr;
}

void Pool::record_stream_within(Address address, Driver& device, Stream stream) {
  const Lock lock(mutex_);
  Block* block = live_block_around(address);
  if (block != nullptr && area_of(*block).space.is_eager()) note_use(*block, device, stream);
}

void Pool::note_use(Block& block, Driver& device, Stream stream) {
  if (&device == driver_.get() && stream == stream_of(block)) return;
  if (journal_) journal_->used(block.address, stream);
  Use use{&device, stream};
  // If the driver cannot say, the use counts as real, which is the safe side.
  if (!gate_->allows(Need::essential)) attempt([&] { use.captured = device.is_capturing(stream); });
  std::vector<Use>& uses = notes_of(block).uses;
  if (std::ranges::find(uses, use) == uses.end()) uses.push_back(use);
}

void Pool::log(Action action, const Block& block, const Origin* origin) {
  if (!history_.is_active()) return;
  Record record{
      action, {block.address, block.requested}, stream_of(block), area_of(block).space.id};
  if (origin != nullptr) record.origin = *origin;
  if (!record.origin.stack) record.origin.stack = stack_of(block);
  history_.add(std::move(record));
}

void Pool::log(Action action, Range range, const Area& area, const Caller& caller) {
  if (!history_.is_active()) return;
  history_.add({action, range, caller.stream, area.space.id,
                caller.origin != nullptr ? *caller.origin : Origin{}});
}

void Pool::add_held(const Area& area, Bytes size, Place place) {
  area.footprint.held += size;
  place == Place::host ? stats_.host_page_bytes.add(size) : count_gained(area, size);
}

void Pool::remove_held(const Area& area, Bytes size, Place place) {
  area.footprint.held -= size;
  place == Place::host ? stats_.host_page_bytes.remove(size) : count_released(area, size);
}

void Pool::count_gained(const Area& area, Bytes size) {
  const PoolId& id = area.space.id;
  stats_.held_bytes.add(area.size_class, size);
  if (id != kMainPool) stats_.held_by_private_pool[id].add(area.size_class, size);
}

void Pool::count_released(const Area& area, Bytes size) {
  const PoolId& id = area.space.id;
  stats_.held_bytes.remove(area.size_class, size);
  if (id != kMainPool) stats_.held_by_private_pool[id].remove(area.size_class, size);
}

Block* Pool::live_block_around(Address address) const {
  if (Block* block = live_.find(address)) return block;
  for (const auto& [id, space] : spaces_) {
    for (const Area* area : space->areas()) {
      Block* block = area->block_at(address);
      if (block != nullptr) return block->state == BlockState::live ? block : nullptr;
    }
  }
  return nullptr;
}

}  // namespace torch_pool
