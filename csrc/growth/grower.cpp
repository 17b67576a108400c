#include "growth/grower.h"

namespace torch_pool {
namespace {

/// The addresses to reserve at once. A block cannot cross from one range to the next, so the
/// busiest heap gets a long one. But there may be thousands of graphs and regions, and little room
/// under `ulimit -v`, so each of those takes a smaller share the more there are.
Bytes range_size(const Area& area, std::size_t spaces, Bytes capacity, Bytes addresses_left) {
  const Bytes share = addresses_left / (area.space.is_main() ? 64 : 56 + (4 * spaces));
  if (area.size_class == SizeClass::small) return std::min(capacity / 16, share);
  if (area.space.is_main()) return std::min(4 * capacity, addresses_left / 3);
  // One that has outgrown its ranges at least doubles them.
  return std::min({capacity, std::max(share, 2 * area.footprint.held), addresses_left / 64});
}

}  // namespace

bool Grower::grow(Miss& miss, const Steps& steps) {
  bool has_added = false;
  for (miss.device_free.reset();;) {
    ArenaLock lock = steps.fill ? arena_.lock() : arena_.lock_present(*miss.space);
    Decision next = steps.decide(lock);
    if (const auto* reuse = std::get_if<decision::Reuse>(&next)) {
      steps.finish(lock, reuse->block, reuse->block->address);
      return true;
    }
    if (auto* plan = std::get_if<BackingPlan>(&next)) {
      if (!plan->only_adds) return add_pages(std::move(lock), std::move(*plan), miss, steps);
      const Steps unfinished{{},
                             [](const ArenaLock& /*lock*/, Block* /*idle*/, Address /*start*/) {}};
      // If that failed or was not enough, the pages move for good.
      miss.may_borrow = add_pages(std::move(lock), std::move(*plan), miss, unfinished) &&
                        !std::exchange(has_added, true);
      miss.device_free.reset();
      continue;
    }
    if (const auto* segment = std::get_if<decision::AddSegment>(&next)) {
      return add_segment(std::move(lock), segment->size, miss, steps);
    }
    lock.unlock();
    if (std::holds_alternative<decision::AskDevice>(next)) {
      miss.device_free = pages_.driver.free_memory();
      continue;
    }
    const auto* addresses = std::get_if<decision::AddAddresses>(&next);
    if (addresses == nullptr) return false;
    if (add_addresses(*addresses->area, addresses->size)) continue;
    if (addresses->area == miss.area) return false;
    miss.may_borrow = false;  // There are no addresses for a loan or a private page.
  }
}

bool Grower::add_addresses(Area& area, Bytes size) {
  const DeviceTraits& traits = pages_.driver.traits();
  const Bytes least = round_up(size, traits.granularity);
  ArenaLock lock = arena_.lock();
  const Bytes left = lock->budget().addresses_left();
  Bytes wanted = range_size(area, lock->spaces().size(), traits.capacity, left);
  lock.unlock();
  if (least > left) return false;
  for (;; wanted /= 2) {
    wanted = std::max(round_down(wanted, traits.granularity), least);
    activity_.count(&Activity::address_calls);
    if (const std::optional<Address> start = pages_.driver.reserve_addresses(wanted)) {
      lock.lock();
      lock->budget().add_addresses(wanted);
      area.add_hole({*start, wanted});
      return true;
    }
    if (wanted == least) return false;
  }
}

bool Grower::add_segment(ArenaLock lock, Bytes size, const Miss& miss, const Steps& steps) {
  Grant grant = pages_.grants.coming(size);
  const std::shared_ptr<SegmentSource> source = miss.space->source;
  // See Note [Tickets and foreign code].
  std::optional<Transit::Ticket> ticket;
  if (!source) ticket.emplace(arena_.transit());
  lock.unlock();
  const std::optional<Address> start = [&] {
    const ActivityLog::Timer timer(activity_);
    return source ? source->allocate(size) : segments_.allocate_segment(size);
  }();
  if (!start) return false;
  activity_.count(&Activity::segments_allocated);
  const std::optional<Bytes> device_free = free_after_growth(miss, size);

  lock.lock();
  grant = {};
  lock->budget().note_growth(size, device_free);
  steps.finish(lock, &lock->add_segment(*miss.area, {*start, size}, miss.caller), *start);
  return true;
}

bool Grower::add_pages(ArenaLock lock, BackingPlan plan, const Miss& miss, const Steps& steps) {
  Transaction transaction(lock, arena_, pages_, std::move(plan));
  lock.unlock();
  order_.timeline.order_after(miss.caller.stream, miss.will_wait_for);
  if (!place(transaction, steps)) return false;
  const Epoch epoch = commit(transaction, miss, steps);
  // The holes that moved pages leave behind come free when this fence passes.
  if (!miss.capturing && !order_.timeline.covers(epoch)) order_.timeline.record(miss.caller.stream);
  return true;
}

bool Grower::place(Transaction& transaction, const Steps& steps) {
  if (!steps.fill) return transaction.place({});
  bool placed = false;
  try {
    placed = transaction.place(steps.fill);
  } catch (const DriverError&) {
    steps.wait_for_copies();
    throw;
  }
  steps.wait_for_copies();
  return placed;
}

Epoch Grower::commit(Transaction& transaction, const Miss& miss, const Steps& steps) {
  const BackingPlan& plan = transaction.plan();
  const std::optional<Bytes> device_free = free_after_growth(miss, plan.created);
  if (!plan.placements.empty()) paging_has_worked_ = true;
  const auto moved = static_cast<std::size_t>(
      std::ranges::count_if(plan.placements, [](auto& each) { return each.from.has_value(); }));
  activity_.count(&Activity::pages_moved, moved);

  const ArenaLock lock = arena_.lock();
  if (moved > 0 && plan.first != nullptr) planner_(lock).note_move(miss, moved, plan.moved);
  if (plan.loan > 0) {
    Block& head = *transaction.commit_loan(lock, miss.point, miss.caller.stream).head;
    steps.finish(lock, &head, head.address);
    return 0;
  }
  lock->budget().note_growth(plan.created, device_free);
  if (steps.vacate) steps.vacate(lock);
  const Epoch epoch = transaction.commit(lock, miss.caller.origin);
  if (plan.first == nullptr) {
    steps.finish(lock, nullptr, {});
    return epoch;
  }
  Area& area = area_of(*plan.first);
  if (lock->ledger().history().is_active()) {
    for (const Range& range : stretches_of(plan.placements)) {
      lock->log(Action::map, range, area, miss.caller);
    }
  }
  const Address start = plan.first->address;
  steps.finish(lock, &area.fuse(*plan.first, plan.end, miss.caller.stream, epoch), start);
  return epoch;
}

/// What the device has free, after growth that may have reached into the headroom.
std::optional<Bytes> Grower::free_after_growth(const Miss& miss, Bytes size) {
  std::optional<Bytes> free;
  if (miss.at_limit && size > 0) pages_.driver.attempt([&] { free = pages_.driver.free_memory(); });
  return free;
}

bool Grower::find_unreported(Miss& miss, Bytes size) {
  const Bytes reported = std::max(pages_.driver.free_memory(), miss.proven_free);
  ArenaLock lock = arena_.lock();
  const Bytes wanted = round_up(size, 2 * kMiB) + lock->budget().kept_for_spilling();
  if (wanted <= reported || size > lock->budget().room_under_limit()) return false;
  const Transit::Ticket ticket(arena_.transit());
  lock.unlock();
  // A segment takes one call, which is its own test. Another library may have hooked that call, to
  // make room for it.
  if (miss.area->backing == Backing::paged && !pages_.supply.device_gives(wanted)) return false;
  miss.proven_free = wanted;
  return true;
}

}  // namespace torch_pool
