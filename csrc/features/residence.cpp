#include "features/residence.h"

namespace torch_pool {

Bytes Residence::demote(std::span<const Address> cold, Bytes size, const Caller& caller) {
  return in_turn(caller, Taking::all, [&](const Migrations::Turn& turn) {
    return demoter_.demote(turn, coldest(turn, cold, size, false), true);
  });
}

Bytes Residence::arrange(std::span<const Address> cold, Bytes size, const Caller& caller) {
  Promoter::Choice choice{.may_borrow_headroom = false};
  const Bytes demoted = in_turn(caller, Taking::all, [&](const Migrations::Turn& turn) {
    const Bytes moved = demoter_.demote(turn, coldest(turn, cold, size, true), true);
    // The host pages have other sizes than the device pages had, so they are looked up again.
    for (const ColdPage& page : coldest(turn, cold, size, true)) {
      choice.staying.insert(page.home.range.start);
    }
    return moved;
  });
  choice.most = surplus(host_bytes(), size);
  if (choice.most == 0) return demoted;
  make_room_to_promote(choice.most, caller);
  return demoted + in_turn(caller, Taking::those_on_the_host, [&](const Migrations::Turn& turn) {
           return promoter_.promote(turn, choice, caller);
         });
}

Bytes Residence::demote_any(Bytes size, bool is_limited, const Caller& caller) {
  return in_turn(caller, Taking::all, [&](const Migrations::Turn& turn) {
    std::vector<Address> all;
    Arena::Lock lock = arena_.lock();
    arena_.live().for_each([&](Address start, const Block& /*any*/) { all.push_back(start); });
    const Bytes unreserved = surplus(arena_.reservable_bytes(), pages_.budget.floor());
    lock.unlock();
    std::ranges::sort(all);
    return demoter_.demote(turn, coldest(turn, all, std::min(size, unreserved), false), is_limited);
  });
}

Bytes Residence::promote_all(const Caller& caller) {
  if (host_bytes() == 0 || !settle(caller)) return 0;
  make_room_to_promote(host_bytes(), caller);
  return in_turn(caller, Taking::those_on_the_host,
                 [&](const Migrations::Turn& turn) { return promoter_.promote(turn, {}, caller); });
}

Bytes Residence::unspill(const Caller& caller) {
  if (host_bytes() == 0) return 0;
  migrations_.wait_for_device(caller.stream, "unspill");
  if (const Arena::Lock lock = arena_.lock_settled(arena_.spaces().main());
      !arena_.spaces().spill().is_present()) {
    throw PauseError("cannot unspill while the pool is paused");
  }
  const Bytes moved = promote_all(caller);
  release_spare_host_pages(caller);
  return moved;
}

bool Residence::release_spare_host_pages(const Caller& caller) {
  if (const Arena::Lock lock = arena_.lock();
      pages_.shelf.size() == 0 && !arena_.demoted().has_idle())
    return false;
  if (!settle(caller)) return false;
  // Another thread may put a page back while a copy still uses it, so those are waited for too.
  return pages_.shelf.release([&] { return reclaimer_.drain(); });
}

Bytes Residence::on_host(Address start) {
  const Arena::Lock lock = arena_.lock();
  const Block* block = arena_.live().find(start);
  if (block == nullptr || !may_be_on_host(*block) || area_of(*block).is_absent()) return 0;
  Bytes size = 0;
  for (Address at = start; at < block->end();) {
    const auto [home, place] = pages_.table.home_at(at);
    size += place == Place::host ? home.within(block->range()).size : 0;
    at = home.end();
  }
  return size;
}

Bytes Residence::in_turn(const Caller& caller, Taking taking,
                         const std::function<Bytes(const Migrations::Turn&)>& work) {
  if (!settle(caller)) return 0;
  const Migrations::Turn turn(migrations_, [&] {
    std::vector<Space*> spaces;
    if (!arena_.is_paging() || !arena_.spaces().main().is_present()) return spaces;
    for (Space& space : arena_.spaces().all()) {
      const bool is_wanted =
          taking == Taking::all || space.role == Role::spill || arena_.demoted().has_any_in(space);
      if (is_wanted && space.is_eager() && space.is_present()) spaces.push_back(&space);
    }
    return spaces;
  });
  // Other threads may have queued work until the spaces were taken from them.
  return !turn.spaces().empty() && reclaimer_.drain() ? work(turn) : 0;
}

/// Waits for the device, and clears away the host pages that are idle. False during a capture.
bool Residence::settle(const Caller& caller) {
  order_.captures.refresh(caller.stream);
  if (order_.driver.is_capturing(caller.stream) || !reclaimer_.drain()) return false;
  demoter_.collect_idle(order_.timeline.passed());
  reclaimer_.release_idle_host_pages(caller);
  return true;
}

std::vector<ColdPage> Residence::coldest(const Migrations::Turn& turn,
                                         std::span<const Address> cold, Bytes size,
                                         bool counts_host_pages) {
  const Arena::Lock lock = arena_.lock();
  return coldest_pages(arena_, pages_.table, turn, cold, size, counts_host_pages);
}

Bytes Residence::host_bytes() {
  const Arena::Lock lock = arena_.lock();
  return arena_.ledger().on_host();
}

/// The idle device pages may be too large to take the place of the host's.
void Residence::make_room_to_promote(Bytes size, const Caller& caller) {
  const Bytes device_free = pages_.driver.free_memory();
  if (const Arena::Lock lock = arena_.lock(); size <= pages_.budget.usual_room(device_free)) return;
  reclaimer_.release_idle_pages(caller);
}

}  // namespace torch_pool
