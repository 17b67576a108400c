// What the pool can do about a need for memory by itself. `miss_path.cpp` has their order.

#include "pool/miss_path.h"

namespace torch_pool {
namespace {

/// Stale mappings pile up while no fence can pass. At this many times the device's capacity, the
/// pool grows instead of moving pages, so that the driver's tables stay bounded.
constexpr Bytes kStalePerCapacity = 8;

constexpr auto kEveryArea = [](const Area& /*area*/) { return true; };

}  // namespace

/// Takes back finished frees, and serves the miss if a free block or a remembered loan will do.
MissPath::Outcome MissPath::take_free_block(Attempt& attempt) {
  Miss& miss = attempt.miss;
  const Stream stream = miss.caller.stream;
  order_.captures.refresh(stream);
  pages_.supply.release();
  order_.pending.catch_up_on({&order_.driver, stream});
  reclaimer_.collect_pending();
  const bool is_fence_due = !miss.capturing && planner_(arena_.lock()).claim_fence();
  if (is_fence_due) order_.timeline.record(stream);

  ArenaLock lock = arena_.lock_present(*miss.space);
  Planner& planner = planner_(lock);
  Block* block = miss.area->best_fit(miss.size, stream);
  if (block == nullptr) block = planner.in_private_page(miss);
  if (block != nullptr) return attempt.served_with(lock->take(*block, miss.size, attempt.request));
  miss.point = planner.point_of(miss.size);
  if (take_loan(lock, attempt) == Outcome::served) return Outcome::served;
  const bool wants_fence =
      !miss.capturing && planner.wants_fence(miss) && planner.pay_for_fence(miss);
  lock.unlock();
  if (wants_fence) order_.timeline.record(stream);
  order_.timeline.poll();
  return wants_fence ? take_loan(arena_.lock_present(*miss.space), attempt) : Outcome::next;
}

MissPath::Outcome MissPath::take_loan(const ArenaLock& lock, Attempt& attempt) {
  const Miss& miss = attempt.miss;
  if (!miss.space->is_main() || miss.area->backing != Backing::paged || miss.capturing)
    return Outcome::next;
  const Loan* loan = lock->loans().take(miss.point, miss.size, miss.caller.stream);
  if (loan == nullptr) return Outcome::next;
  pages_.activity.count(&Activity::loans_repeated);
  return attempt.served_with(lock->hand_out(*loan, attempt.request));
}

MissPath::Outcome MissPath::move_or_grow(Attempt& attempt) {
  Miss& miss = attempt.miss;
  inspector_.note_miss();
  miss.at_limit = false;
  miss.will_wait_for = 0;
  const auto has_too_many_pending = [&] {
    const ArenaLock lock = arena_.lock();
    const std::optional<Quantity>& most = settings_(lock).max_pending;
    return most &&
           lock->ledger().stats().pending_bytes.current > most->of(pages_.driver.traits().capacity);
  };
  while (has_too_many_pending() && wait_for_oldest_pending(miss)) {
  }
  if (has_many_stale_mappings()) reclaimer_.release_addresses(kEveryArea);
  miss.may_move = !has_many_stale_mappings();
  reclaimer_.shrink_to_limit(miss.caller);
  release_unsuitable_pages(miss);
  return try_to_grow(attempt);
}

/// From here on, the miss may also move pages of any size.
MissPath::Outcome MissPath::borrow_headroom(Attempt& attempt) {
  Miss& miss = attempt.miss;
  miss.at_limit = true;
  attempt.cannot_fit = !could_fit(miss);
  if (attempt.cannot_fit) return Outcome::next;
  if (!miss.may_move && reclaimer_.drain()) reclaimer_.release_addresses(kEveryArea);
  if (take_free_block(attempt) == Outcome::served) return Outcome::served;
  release_unsuitable_pages(miss);
  return try_to_grow(attempt);
}

/// Makes the asking stream wait on the device, for as little as will do. The host goes on.
MissPath::Outcome MissPath::wait_on_stream(Attempt& attempt) {
  Miss& miss = attempt.miss;
  if (attempt.cannot_fit) return Outcome::next;
  while (wait_for_oldest_pending(miss)) {
    if (try_to_grow(attempt) == Outcome::served) return Outcome::served;
  }
  if (!may_make_stream_wait(miss)) return Outcome::next;
  order_.timeline.record(miss.caller.stream);
  for (const Epoch epoch : order_.timeline.outstanding()) {
    miss.will_wait_for = epoch;
    if (try_to_grow(attempt) == Outcome::served) return Outcome::served;
  }
  miss.will_wait_for = 0;
  return Outcome::next;
}

/// Takes a free block from a `MemPool` that was made with `use_on_oom`.
MissPath::Outcome MissPath::borrow_from_mem_pool(Attempt& attempt) {
  const Miss& miss = attempt.miss;
  if (attempt.cannot_fit || !miss.space->is_main()) return Outcome::next;
  const ArenaLock lock = arena_.lock();
  for (const Space& space : lock->spaces().all()) {
    if (!space.serves_on_oom || !space.is_present()) continue;
    for (Area* area : space.areas()) {
      const bool suits = area->size_class == miss.area->size_class &&
                         (area->backing == Backing::plain || miss.area->backing == Backing::paged);
      if (Block* block = suits ? area->best_fit(miss.size, miss.caller.stream) : nullptr) {
        return attempt.served_with(lock->take(*block, miss.size, attempt.request));
      }
    }
  }
  return Outcome::next;
}

MissPath::Outcome MissPath::wait_on_host(Attempt& attempt) {
  Miss& miss = attempt.miss;
  if (attempt.cannot_fit) return Outcome::next;
  if (reclaimer_.drain()) {
    pages_.activity.count(&Activity::retries);
    if (try_to_grow(attempt) == Outcome::served) return Outcome::served;
  }
  // Released pages can come back in other sizes, and as other kinds of memory.
  reclaimer_.release_idle(miss.caller);
  if (try_to_grow(attempt) == Outcome::served) return Outcome::served;
  return grower_.find_unreported(miss, miss.size) ? try_to_grow(attempt) : Outcome::next;
}

MissPath::Outcome MissPath::try_to_grow(Attempt& attempt) {
  Miss& miss = attempt.miss;
  const auto decide = [&](const ArenaLock& lock) { return planner_(lock).for_request(miss); };
  const auto finish = [&](const ArenaLock& lock, Block* block, Address /*start*/) {
    const Loan* loan = loan_of(*block);
    attempt.receipt = loan != nullptr ? lock->hand_out(*loan, attempt.request)
                                      : lock->take(*block, miss.size, attempt.request);
  };
  return grower_.grow(miss, {decide, finish}) ? Outcome::served : Outcome::next;
}

/// Releases idle pages that are too large to move under the request, so that the pool need not
/// grow. It never waits.
void MissPath::release_unsuitable_pages(const Miss& miss) {
  if (miss.capturing) return;
  ArenaLock lock = arena_.lock();
  const Bytes private_bytes = planner_(lock).private_pages_to_release(miss);
  if (private_bytes == 0 && !planner_(lock).wants_smaller_pages(miss)) return;
  lock.unlock();
  const auto release = [&] {
    return private_bytes > 0 ? reclaimer_.release_private_pages(private_bytes, miss.caller)
                             : reclaimer_.release_pages(kMainPool, 1, miss.caller);
  };
  if (release() > 0 || !order_.timeline.outstanding().empty()) return;
  order_.timeline.record(miss.caller.stream);
  order_.timeline.poll();
  release();
}

/// See Note [Stale mappings]. Those of loans have a limit of their own.
bool MissPath::has_many_stale_mappings() {
  const Bytes mapped = pages_.mapper.mapped_bytes();
  const ArenaLock lock = arena_.lock();
  const Bytes stale = surplus(mapped, lock->table().device_bytes() + lock->loans().bytes());
  return stale > kStalePerCapacity * pages_.driver.traits().capacity;
}

/// False if even all the memory that is not live would be too little.
bool MissPath::could_fit(Miss& miss) {
  const Bytes device_free = miss.space->source ? kUnlimited : pages_.driver.free_memory();
  ArenaLock lock = arena_.lock();
  const Bytes unused = lock->ledger().backed() - lock->ledger().live();
  const Bytes missing = surplus(miss.size, unused + pages_.grants.device.leaving);
  if (missing <= lock->budget().room_at_limit(device_free)) return true;
  lock.unlock();
  return grower_.find_unreported(miss, missing);
}

bool MissPath::may_make_stream_wait(const Miss& miss) const {
  return !miss.capturing && miss.space->is_eager() && !order_.captures.any();
}

/// Gives the asking stream the oldest pending block that could help. False if there is none.
bool MissPath::wait_for_oldest_pending(const Miss& miss) {
  if (!may_make_stream_wait(miss)) return false;
  Timeline& timeline = order_.timeline;
  const Stream stream = miss.caller.stream;
  const auto suits = [&](const Block& block) {
    const Area& area = area_of(block);
    return area.space.is_eager() && area.space.is_present() && area.backing == miss.area->backing;
  };
  // Another stream's block takes a wait for a fence too.
  const auto can_wait_for = [&](const Block& block) {
    return stream_of(block) == stream || timeline.covers(block.epoch);
  };
  ArenaLock lock = arena_.lock();
  if (const Block* oldest = order_.pending.oldest(suits);
      oldest != nullptr && !can_wait_for(*oldest)) {
    lock.unlock();
    timeline.record(stream);
    lock.lock();
  }
  std::optional<PendingFrees::Entry> entry = order_.pending.take_oldest(
      [&](const Block& block) { return suits(block) && can_wait_for(block); });
  if (!entry) return false;
  const Transit::Ticket ticket(arena_.transit());
  Block& block = *entry->block;
  const Epoch fence = stream_of(block) != stream ? block.epoch : 0;
  lock.unlock();
  try {
    timeline.order_after(stream, fence);
    for (const auto& [use, event] : entry->waits)
      order_.driver.stream_wait(stream, event->handle());
  } catch (const DriverError&) {
    order_.pending.put(std::move(*entry));
    throw;
  }
  pages_.activity.count(&Activity::stream_waits);
  const ArenaLock relocked = arena_.lock();
  // Only a later fence covers the wait, whose events may be another device's.
  block.epoch = timeline.now();
  block.heap->reassign(block, stream);
  relocked->finish_pending(block);
  return true;
}

/// Adds what the floor lacks as one free block.
bool MissPath::try_reserve(Bytes size, const Caller& caller) {
  const DeviceTraits& traits = pages_.driver.traits();
  const Caller owner{order_.lasting_or_default(caller.stream), caller.origin};
  const auto is_allowed = [&](const Budget& budget) {
    return size <= surplus(std::min(budget.limit(), traits.capacity), budget.reserved());
  };
  const auto missing = [&](const ArenaLock& lock) {
    return surplus(lock->budget().floor() + size, lock->reservable_bytes());
  };
  bool reserved = false;
  const auto finish = [&](const ArenaLock& lock, Block* /*block*/, Address /*start*/) {
    reserved = is_allowed(lock->budget()) && missing(lock) == 0;
    if (reserved) lock->budget().reserve(size);
  };
  // Other threads may release pages, and a fallback to plain segments changes what counts.
  while (!reserved) {
    ArenaLock lock = arena_.lock_unchanging();
    finish(lock, nullptr, {});
    if (reserved || !is_allowed(lock->budget())) break;
    Space& main = lock->spaces().main();
    Miss miss{
        .space = main.shared_from_this(),
        .area = &main.area(lock->is_paging() ? Backing::paged : Backing::plain, SizeClass::large),
        .size = round_up(missing(lock), traits.granularity),
        .caller = owner,
        .at_limit = true};
    lock.unlock();
    const Grower::Steps steps{
        [&](const ArenaLock& held) { return planner_(held).for_reservation(miss); }, finish};
    const auto grow = [&] {
      return grower_.grow(miss, steps) ||
             (grower_.find_unreported(miss, miss.size) && grower_.grow(miss, steps));
    };
    if (!with_fallback(miss, grow)) break;
  }
  return reserved;
}

bool MissPath::with_fallback(Miss& miss, const std::function<bool()>& grow) {
  if (miss.area->backing == Backing::paged && !pages_.driver.traits().has_virtual_memory) {
    fall_back_to_plain(miss, "the device does not support it");
  }
  try {
    return grow();
  } catch (const DriverError& error) {
    const bool unsupported = error.cause() == DriverError::Cause::unsupported;
    if (miss.area->backing == Backing::plain || (grower_.paging_has_worked() && !unsupported))
      throw;
    fall_back_to_plain(miss, error.what());
    return grow();
  }
}

void MissPath::fall_back_to_plain(Miss& miss, const std::string& reason) {
  ArenaLock lock = arena_.lock();
  miss.area = &miss.space->area(Backing::plain, miss.area->size_class);
  if (!lock->break_paging()) return;
  lock.unlock();
  hooks_.warn("torch_pool cannot use virtual memory management on GPU " +
              std::to_string(pages_.driver.traits().ordinal) + " (" + reason +
              "). It falls back to plain cudaMalloc segments, which fragment more. Run"
              " `torch-pool doctor` for advice.");
}

}  // namespace torch_pool
