#include "pool/miss_ladder.h"

namespace torch_pool {
namespace {

/// Stale mappings pile up while no fence can pass. At this many times the device's capacity, the
/// pool grows instead of moving pages, so that the driver's tables stay bounded.
constexpr Bytes kStalePerCapacity = 8;

constexpr auto kEveryArea = [](const Area& /*area*/) { return true; };

}  // namespace

void MissLadder::apply(const Settings& settings) {
  most_pending_ =
      settings.max_pending ? settings.max_pending->of(pages_.driver.traits().capacity) : kUnlimited;
}

std::optional<Receipt> MissLadder::catch_up(Miss& miss, const Request& request) {
  order_.captures.refresh(miss.caller.stream);
  pages_.supply.release();
  order_.pending.catch_up_on({&order_.driver, miss.caller.stream});
  reclaimer_.collect_pending();
  Arena::Lock lock = arena_.lock_present(*miss.space);
  if (!miss.capturing && planner_.take_turn_for_fence()) {
    lock.unlock();
    order_.timeline.record(miss.caller.stream);
    lock = arena_.lock_present(*miss.space);
  }
  Block* block = miss.area->best_fit(miss.size, miss.caller.stream);
  if (block == nullptr) block = planner_.idle_private_page(miss);
  if (block != nullptr) return arena_.take(*block, miss.size, request);
  miss.point = planner_.point_of(miss.size);
  if (auto receipt = take_loan(miss, request)) return receipt;
  const bool wants_fence =
      !miss.capturing && planner_.wants_fence(miss) && planner_.pay_for_fence(miss);
  lock.unlock();
  if (wants_fence) order_.timeline.record(miss.caller.stream);
  order_.timeline.poll();
  if (!wants_fence) return std::nullopt;
  lock = arena_.lock_present(*miss.space);
  return take_loan(miss, request);
}

std::optional<Receipt> MissLadder::take_loan(const Miss& miss, const Request& request) {
  if (!miss.space->is_main() || miss.area->backing != Backing::paged || miss.capturing)
    return std::nullopt;
  const Loan* loan = arena_.loans().take(miss.point, miss.size, miss.caller.stream);
  if (loan == nullptr) return std::nullopt;
  activity_.count(&Activity::loans_repeated);
  return arena_.hand_out(*loan, request);
}

/// Releases idle pages that are too large to move under the request, so that the pool need not
/// grow. It never waits.
void MissLadder::release_unsuitable_pages(const Miss& miss) {
  Arena::Lock lock = arena_.lock();
  if (miss.capturing) return;
  const Bytes private_bytes = planner_.private_pages_to_release(miss);
  if (private_bytes == 0 && !planner_.wants_smaller_pages(miss)) return;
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

std::optional<Receipt> MissLadder::climb(Miss& miss, const Request& request) {
  miss.at_limit = false;
  miss.will_wait_for = 0;
  limit_pending(miss);
  if (has_many_stale_mappings()) reclaimer_.release_addresses(kEveryArea);
  miss.may_move = !has_many_stale_mappings();
  reclaimer_.shrink_to_limit(miss.caller);
  release_unsuitable_pages(miss);
  if (auto receipt = try_serve(miss, request)) return receipt;
  miss.at_limit = true;
  return serve_at_limit(miss, request);
}

std::optional<Receipt> MissLadder::try_serve(Miss& miss, const Request& request) {
  std::optional<Receipt> receipt;
  const bool served = grower_.grow(miss, {[&] { return planner_.for_request(miss); },
                                          [&](Block* block, Address /*start*/) {
                                            const Loan* loan = loan_of(*block);
                                            receipt = loan != nullptr
                                                          ? arena_.hand_out(*loan, request)
                                                          : arena_.take(*block, miss.size, request);
                                          }});
  return served ? receipt : std::nullopt;
}

void MissLadder::limit_pending(const Miss& miss) {
  const auto has_too_many = [&] {
    const Arena::Lock lock = arena_.lock();
    return arena_.ledger().stats().pending_bytes.current > most_pending_;
  };
  while (has_too_many() && wait_for_oldest_pending(miss)) {
  }
}

bool MissLadder::has_many_stale_mappings() {
  const Arena::Lock lock = arena_.lock();
  return pages_.stale_bytes() > kStalePerCapacity * pages_.driver.traits().capacity;
}

std::optional<Receipt> MissLadder::serve_at_limit(Miss& miss, const Request& request) {
  if (!could_fit(miss)) return std::nullopt;
  if (!miss.may_move && reclaimer_.drain()) reclaimer_.release_addresses(kEveryArea);
  if (auto receipt = catch_up(miss, request)) return receipt;
  release_unsuitable_pages(miss);
  if (auto receipt = serve_behind_waits(miss, request)) return receipt;
  if (auto receipt = borrow(miss, request)) return receipt;

  if (reclaimer_.drain()) {
    activity_.count(&Activity::retries);
    if (auto receipt = try_serve(miss, request)) return receipt;
  }
  // Released pages can come back in other sizes, and as other kinds of memory.
  reclaimer_.release_idle(miss.caller);
  if (auto receipt = try_serve(miss, request)) return receipt;
  return grower_.find_unreported(miss, miss.size) ? try_serve(miss, request) : std::nullopt;
}

/// False if even all the memory that is not live would be too little.
bool MissLadder::could_fit(Miss& miss) {
  const Bytes device_free = miss.space->source ? kUnlimited : pages_.driver.free_memory();
  Arena::Lock lock = arena_.lock();
  const Ledger& ledger = arena_.ledger();
  const Bytes missing =
      surplus(miss.size, ledger.backed() - ledger.live() + pages_.budget.leaving_bytes());
  if (missing <= pages_.budget.room_at_limit(device_free)) return true;
  lock.unlock();
  return grower_.find_unreported(miss, missing);
}

/// Makes the asking stream wait on the device, for as little as will do. The host goes on.
std::optional<Receipt> MissLadder::serve_behind_waits(Miss& miss, const Request& request) {
  do {
    if (auto receipt = try_serve(miss, request)) return receipt;
  } while (wait_for_oldest_pending(miss));
  if (!may_make_stream_wait(miss)) return std::nullopt;
  order_.timeline.record(miss.caller.stream);
  for (const Epoch epoch : order_.timeline.outstanding()) {
    miss.will_wait_for = epoch;
    if (auto receipt = try_serve(miss, request)) return receipt;
  }
  miss.will_wait_for = 0;
  return std::nullopt;
}

bool MissLadder::may_make_stream_wait(const Miss& miss) const {
  return !miss.capturing && miss.space->is_eager() && !order_.captures.any();
}

/// Gives the asking stream the oldest pending block that could help. False if there is none.
bool MissLadder::wait_for_oldest_pending(const Miss& miss) {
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
  Arena::Lock lock = arena_.lock();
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
  activity_.count(&Activity::stream_waits);
  const Arena::Lock relocked = arena_.lock();
  // Only a later fence covers the wait, whose events may be another device's.
  block.epoch = timeline.now();
  block.heap->reassign(block, stream);
  arena_.finish_pending(block);
  return true;
}

/// Takes a free block from a `MemPool` that was made with `use_on_oom`.
std::optional<Receipt> MissLadder::borrow(const Miss& miss, const Request& request) {
  if (!miss.space->is_main()) return std::nullopt;
  const Arena::Lock lock = arena_.lock();
  for (const Space& space : arena_.spaces().all()) {
    if (!space.lends_on_oom || !space.is_present()) continue;
    for (Area* area : space.areas()) {
      const bool suits = area->size_class == miss.area->size_class &&
                         (area->backing == Backing::plain || miss.area->backing == Backing::paged);
      if (Block* block = suits ? area->best_fit(miss.size, miss.caller.stream) : nullptr) {
        return arena_.take(*block, miss.size, request);
      }
    }
  }
  return std::nullopt;
}

}  // namespace torch_pool
