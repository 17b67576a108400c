#include "pool/pool.h"

namespace torch_pool {

Pool::Pool(std::shared_ptr<Driver> driver, const Settings& settings, Hooks hooks)
    : driver_(std::move(driver)), hooks_(std::move(hooks)) {
  apply(arena_.lock(), settings);
}

Pool::~Pool() {
  if (!reclaimer_.release_everything()) return;
  pause_.release_everything();
  host_heap_.release_everything();
  host_cache_.release(HostUse::offloading);
}

Block* Pool::find_hit(const ArenaLock& lock, const Request& request, Bytes largest) {
  Area* area = request.size <= largest ? lock->find_area(request) : nullptr;
  if (area == nullptr || !area->space.is_present()) [[unlikely]] {
    return nullptr;
  }
  return area->best_fit(block_size(request.size), request.caller.stream);
}

// A hit, and the free of a block that one stream used, make no driver call and no `malloc`.
[[gnu::flatten]] Receipt Pool::allocate(const Request& request) {
  if (const ArenaLock lock = arena_.lock();
      Block* block = find_hit(lock, request, largest_hit_.load(std::memory_order_relaxed)))
      [[likely]] {
    return lock->take(*block, block_size(request.size), request);
  }
  return allocate_after_miss(request);
}

Receipt Pool::allocate_after_miss(const Request& request) {
  const bool is_large = request.size >= Offloading::kSmallest;
  if (is_large && reports_requests_) hooks_.offloading()->before_request(request);
  const Receipt receipt = serve(request);
  // Offloading may have begun during this very request.
  if (is_large && reports_requests_) hooks_.offloading()->after_request(request, receipt.block);
  return receipt;
}

/// In a job with several streams, most misses need only the blocks that have finished waiting. And
/// a request that is reported may be no miss at all.
Receipt Pool::serve(const Request& request) {
  if ((reclaimer_.collect_pending() || reports_requests_) && !diverts_hits_) {
    const ArenaLock lock = arena_.lock();
    if (Block* block = find_hit(lock, request, largest_request_)) {
      return lock->take(*block, block_size(request.size), request);
    }
  }
  return miss_path_.allocate(request);
}

void Pool::divert_hits(bool diverts) {
  if (diverts_hits_.exchange(diverts) != diverts) choose_largest_hit(arena_.lock());
}

void Pool::report_requests(bool reports) {
  reports_requests_ = reports;
  choose_largest_hit(arena_.lock());
}

void Pool::choose_largest_hit(const ArenaLock& /*lock*/) {
  const Bytes unreported = reports_requests_ ? Offloading::kSmallest - 1 : largest_request_;
  largest_hit_ = diverts_hits_ ? 0 : unreported;
}

[[gnu::flatten]] std::optional<Receipt> Pool::free(Address address, const Origin* origin) {
  ArenaLock lock = arena_.lock();
  Block* block = lock->extract(address);
  if (block == nullptr) return std::nullopt;
  const Range range = block->range();
  const bool spilled = area_of(*block).space.role == Role::spill;
  Block& freed = lock->retire(*block, origin);
  const Receipt receipt = lock->receipt(range);
  const bool is_pending = freed.state == BlockState::pending;
  if (is_pending || spilled || lock->budget().owed() > 0) [[unlikely]] {
    const Chores chores{is_pending ? &freed : nullptr, spilled,
                        lock->budget().owed() > 0 && headroom_.is_helped_by(lock, freed)};
    lock.unlock();
    do_chores(chores);
  }
  return receipt;
}

void Pool::do_chores(const Chores& chores) {
  if (chores.pending != nullptr)
    order_.pending.add(*chores.pending, notes_of(*chores.pending).uses);
  if (chores.spilled) order_.timeline.record();
  if ((chores.repays && headroom_.start_repaying()) || chores.spilled) hooks_.wants_tidying();
}

Receipt Pool::allocate_at(Address address, const Request& request) {
  const std::shared_ptr<Space> space = arena_.locate(request).first;
  const Range wanted{address, block_size(std::min(request.size, largest_request_))};
  const ArenaLock lock = arena_.lock_present(*space);
  for (Area* area : space->areas()) {
    Block* block = area->block_at(address);
    if (block != nullptr && block->is_free() && stream_of(*block) == request.caller.stream &&
        block->range().contains(wanted) && raw(address) % kAlignment == 0) {
      return lock->hand_out(area->take_part(*block, wanted), request.size, request.caller.origin);
    }
  }
  throw Error("cannot allocate " + format_size(request.size) + " at " + format_address(address) +
              ": the address must be a multiple of 512, in memory that is free on the current"
              " stream and in the current pool");
}

bool Pool::record_stream(Address address, StreamCalls& device, Stream stream) {
  order_.pending.catch_up_on({&device, stream});
  const ArenaLock lock = arena_.lock();
  Block* block = lock->live().find(address);
  if (block != nullptr) note_use(lock, *block, device, stream);
  return block != nullptr;
}

void Pool::record_stream_within(Address address, StreamCalls& device, Stream stream) {
  order_.pending.catch_up_on({&device, stream});
  const ArenaLock lock = arena_.lock();
  Block* block = lock->live_block_around(address);
  if (block != nullptr && area_of(*block).space.is_eager()) note_use(lock, *block, device, stream);
}

void Pool::note_use(const ArenaLock& lock, Block& block, StreamCalls& device, Stream stream) {
  if (&device != &order_.driver || stream != stream_of(block))
    lock->note_use(block, {&device, stream});
}

std::optional<Range> Pool::segment_around(Address address) {
  const ArenaLock lock = arena_.lock();
  const Block* block = lock->live_block_around(address);
  return block != nullptr ? std::optional(backed_stretch_around(*block)) : std::nullopt;
}

void Pool::require_present(Address address) {
  ArenaLock lock = arena_.lock();
  if (!swap_.is_busy(lock) && lock->ledger().stats().paused_bytes.current == 0) return;
  const Block* block = arena_.unchanging_block_around(lock, address);
  if (block != nullptr && area_of(*block).is_absent())
    throw PauseError("this memory is paused; call torch_pool.resume() first");
}

bool Pool::is_unreadable(Address address) {
  const ArenaLock lock = arena_.lock();
  const Block* block = lock->live_block_around(address);
  return block != nullptr && area_of(*block).is_absent() &&
         pause_.is_unreadable(lock, &area_of(*block).space);
}

bool Pool::is_unreadable(const PoolId& id) {
  const ArenaLock lock = arena_.lock();
  const Space* space = lock->spaces().find(id);
  return space != nullptr && pause_.is_unreadable(lock, space);
}

void Pool::configure(const std::function<void(Settings&)>& change, const Caller& caller,
                     Bytes unreserved) {
  ArenaLock lock = arena_.lock();
  Settings settings = settings_(lock);
  change(settings);
  const Bytes reserved = lock->budget().reserved() - unreserved;
  const Bytes limit =
      settings.budget ? settings.budget->of(driver_->traits().capacity) : kUnlimited;
  if (limit < reserved) {
    throw Error("a budget of " + format_size(limit) + " is less than the " + format_size(reserved) +
                " reserved; release that first");
  }
  if (settings.virtual_memory != settings_(lock).virtual_memory) {
    if (reserved > 0)
      throw Error("virtual_memory cannot change while memory is reserved; release that first");
    if (lock->ledger().stats().paused_bytes.current > 0 || swap_.is_busy(lock)) {
      throw PauseError("virtual_memory cannot change while memory is paused; resume first");
    }
  }
  lock->budget().unreserve(unreserved);
  apply(lock, settings);
  lock.unlock();
  order_.captures.refresh(caller.stream);
  driver_->attempt([&] {
    reclaimer_.shrink_to_limit(caller);
    if (miss_path_.shed_to_limit(caller)) reclaimer_.shrink_to_limit(caller);
  });
}

void Pool::apply(const ArenaLock& lock, const Settings& settings) {
  spill_.apply(lock, settings_(lock), settings);
  settings_(lock) = settings;
  lock->allow_paging(settings.virtual_memory);
  order_.timeline.allow_fences(settings.fences);
  lock->budget().apply(settings);
  planner_(lock).apply(settings);
}

void Pool::trim(const Caller& caller, const PoolId& only) {
  order_.captures.refresh(caller.stream);
  const Bytes held = arena_.lock()->ledger().held();
  if (only == kMainPool) reclaimer_.release_as_fences_pass(caller);
  reclaimer_.drain_if_useful(only);
  if (only == kMainPool) release_idle_host_memory(caller);
  reclaimer_.release_idle(caller, only);
  reclaimer_.drop_empty_pools();
  if (only != kMainPool) return;
  activity_.count(&Activity::trims);
  const ArenaLock lock = arena_.lock();
  Footprint& main = lock->spaces().main().paged;
  const Bytes need =
      surplus(lock->ledger().held(), main.held) + std::exchange(main.peak_used, main.used);
  lock->budget().stop_keeping_headroom();
  if (Journal* journal = lock->ledger().journal()) journal->cache_emptied();
  planner_(lock).note_trim(surplus(held, lock->ledger().held()), need);
  forget_idle_streams(lock);
}

void Pool::release_idle_host_memory(const Caller& caller) {
  reclaimer_.release_idle_host_pages(caller);
  Offloading* offloading = hooks_.offloading();
  if (offloading == nullptr || !offloading->keeps_host_memory()) {
    demotion_.release_spare_host_pages(caller);
  }
}

Bytes Pool::release_idle(const Caller& caller) {
  order_.captures.refresh(caller.stream);
  const Bytes held = arena_.lock()->ledger().held();
  reclaimer_.drain_if_useful();
  reclaimer_.release_idle(caller);
  return surplus(held, arena_.lock()->ledger().held());
}

Bytes Pool::unspill(const Caller& caller) {
  if (arena_.lock()->ledger().on_host() == 0) return 0;
  swap_.wait_for_device_to("unspill", caller.stream);
  Bytes moved = 0;
  hooks_.while_untouched([&] { moved = demotion_.unspill(caller); });
  demotion_.release_spare_host_pages(caller);
  return moved;
}

/// An external stream that has no memory left need not hold up fences any more.
void Pool::forget_idle_streams(const ArenaLock& lock) {
  if (!order_.streams->has_external()) return;
  std::set<Stream> owners;
  for (const Space& space : lock->spaces().all()) {
    for (Area* area : space.areas()) {
      area->drop_unused_lanes();
      for (const auto& [stream, lane] : area->lanes()) owners.insert(stream);
    }
  }
  order_.streams->keep_only(owners);
}

PauseReport Pool::pause(Tag tag, Contents contents, const Caller& caller) {
  miss_path_.collect_shared();
  if (exports_.any()) exports_.end_unused_shares(tag);
  ++pauses_;
  const PauseReport report = pause_.pause(tag, contents, caller);
  pages_.supply.wait_for_holders();
  // The pause has happened, so an error from here on would tell the caller a lie.
  if (tag == nullptr) driver_->attempt([&] { reclaimer_.release_segments(caller); });
  return report;
}

Bytes Pool::resume(Tag tag, const Caller& caller, const std::function<bool()>& wait) {
  try {
    return miss_path_.resume(tag, caller);
  } catch (const OutOfMemory& error) {
    // The user's hooks have run once, and are not run again.
    while (wait && error.shortage().could_ever_fit() && wait()) {
      miss_path_.collect_shared();
      if (const auto [resumed, needed] = pause_.try_resume(tag, caller); resumed) return needed;
    }
    throw;
  }
}

bool Pool::synchronize() {
  order_.captures.refresh();
  return order_.timeline.synchronize();
}

bool Pool::is_capturing() {
  order_.captures.refresh();
  return order_.captures.any();
}

void Pool::end_route(const PoolId& id, std::optional<Stream> current) {
  private_pools_.end_route(id, current);
  if (headroom_.start_repaying()) hooks_.wants_tidying();
}

void Pool::grant_to(const Pool& peer) {
  order_.timeline.add_peer(peer.order_.streams);
  pages_.mapper.add_peer(peer.driver().traits().ordinal);
}

Stats Pool::survey() {
  order_.captures.refresh();
  driver_->attempt([&] { reclaimer_.collect_pending(); });
  inspector_.sample();
  return stats();
}

}  // namespace torch_pool
