#include "host/demotion.h"

namespace torch_pool {

Bytes Demotion::demote(std::span<const Address> cold, Bytes size, const Caller& caller) {
  const auto work = [&](const Session& session) {
    return demote_pages(session, coldest(session, cold, size, false), true);
  };
  order_.captures.refresh(caller.stream);
  if (!order_.captures.any()) return in_session(caller, Taking::all, work);
  // A graph cannot spill, so this is its only way to get room. Its kernels have not run yet.
  const Session session(swap_, [](const ArenaLock& lock) { return spaces_for(lock, Taking::all); });
  order_.timeline.wait_for_devices();
  return work(session);
}

Bytes Demotion::arrange(std::span<const Address> cold, Bytes size, const Caller& caller) {
  Promotion promotion{.may_borrow_headroom = false};
  const Bytes demoted = in_session(caller, Taking::all, [&](const Session& session) {
    const Bytes moved = demote_pages(session, coldest(session, cold, size, true), true);
    // The host pages have other sizes than the device pages had, so they are looked up again.
    for (const UsedPage& page : coldest(session, cold, size, true)) {
      promotion.staying.insert(page.home.range.start);
    }
    return moved;
  });
  promotion.most = surplus(host_bytes(), size);
  return demoted + (promotion.most > 0 ? promote(promotion, caller) : 0);
}

Bytes Demotion::demote_any(Bytes size, bool is_limited, const Caller& caller, const Sort& sort) {
  return in_session(caller, Taking::all, [&](const Session& session) {
    return demote_pages(session, any_pages(session, size, sort), is_limited);
  });
}

void Demotion::make_host_pages(Bytes size, const Sort& sort) {
  if (cache_.spare_bytes(HostUse::offloading) > 0) return;
  std::optional<Session> session;
  session.emplace(swap_, [](const ArenaLock& lock) { return spaces_for(lock, Taking::all); });
  std::vector<Outgoing> outgoing = ranges_of(any_pages(*session, size, sort), kUnlimited);
  session.reset();
  take_host_pages(outgoing, false);
  for (Outgoing& each : outgoing) cache_.put(std::move(each.host_pages));
}

std::vector<Demotion::UsedPage> Demotion::any_pages(const Session& session, Bytes size,
                                                    const Sort& sort) {
  std::vector<Address> all;
  ArenaLock lock = arena_.lock();
  lock->live().for_each([&](Address start, const Block& /*any*/) { all.push_back(start); });
  const Bytes most = std::min(size, surplus(lock->reservable_bytes(), lock->budget().floor()));
  lock.unlock();
  std::ranges::sort(all);
  if (sort) sort(all);
  return coldest(session, all, most, false);
}

Bytes Demotion::promote_all(const Caller& caller, bool may_leave_again) {
  if (host_bytes() == 0 || !collect_idle(caller)) return 0;
  return promote({.keeps_copies = may_leave_again}, caller);
}

Bytes Demotion::unspill(const Caller& caller) {
  if (!arena_.lock_unchanging()->spaces().spill().is_present()) {
    throw PauseError("cannot unspill while the pool is paused");
  }
  return promote_all(caller);
}

bool Demotion::release_spare_host_pages(const Caller& caller) {
  const bool has_any =
      cache_.spare_bytes(HostUse::offloading) > 0 || arena_.lock()->demoted().has_idle();
  // Another thread may put a page back while a copy still uses it, so those are waited for too.
  return has_any && collect_idle(caller) &&
         cache_.release(HostUse::offloading, [&] { return reclaimer_.drain(); });
}

Bytes Demotion::on_host(Address start) {
  Bytes size = 0;
  for (const Home& each : stretches_of(start)) {
    size += each.place == Place::host ? each.range.size : 0;
  }
  return size;
}

std::vector<Home> Demotion::stretches_of(Address start) {
  const ArenaLock lock = arena_.lock();
  const Block* block = lock->live().find(start);
  if (block == nullptr || area_of(*block).is_absent()) return {};
  if (!may_be_on_host(*block)) return {{block->range(), Place::device}};
  std::vector<Home> stretches;
  for (Address at = start; at < block->end(); at = stretches.back().range.end()) {
    const auto [home, place] = lock->table().home_at(at);
    if (stretches.empty() || stretches.back().place != place) stretches.push_back({{at, 0}, place});
    stretches.back().range.size += home.within(block->range()).size;
  }
  return stretches;
}

Bytes Demotion::in_session(const Caller& caller, Taking taking,
                           const std::function<Bytes(const Session&)>& work) {
  if (!collect_idle(caller)) return 0;
  const Session session(swap_, [&](const ArenaLock& lock) { return spaces_for(lock, taking); });
  // Other threads may have queued work until the spaces were taken from them.
  return !session.spaces().empty() && reclaimer_.drain() ? work(session) : 0;
}

std::vector<Space*> Demotion::spaces_for(const ArenaLock& lock, Taking taking) {
  std::vector<Space*> spaces;
  if (!lock->is_paging() || !lock->spaces().main().is_present()) return spaces;
  for (Space& space : lock->spaces().all()) {
    const bool is_wanted =
        taking == Taking::all || space.role == Role::spill || lock->demoted().has_any_in(space);
    if (is_wanted && space.is_eager() && space.is_present()) spaces.push_back(&space);
  }
  return spaces;
}

bool Demotion::collect_idle(const Caller& caller) {
  if (!swap_.wait_for_device(caller.stream)) return false;
  ArenaLock lock = arena_.lock();
  for (const DemotedPages::Entry& idle : lock->demoted().take_idle(order_.timeline.passed())) {
    lock->log(Action::unmap, idle.home, *idle.area, {});
    cache_.put(lock->remove_pages(*idle.area, idle.home));
  }
  lock.unlock();
  reclaimer_.release_idle_host_pages(caller);
  return true;
}

}  // namespace torch_pool
