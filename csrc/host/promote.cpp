// Putting device pages under blocks that have spilled or were demoted.

#include "host/demotion.h"

namespace torch_pool {

Bytes Demotion::promote(const Promotion& promotion, const Caller& caller) {
  // The idle device pages may be too large to take the place of the host's.
  const Bytes wanted = std::min(promotion.most, host_bytes());
  const Bytes device_free = pages_.driver.free_memory();
  const Bytes room = arena_.lock()->budget().usual_room(device_free);
  if (wanted > room) reclaimer_.release_idle_pages(caller);

  return in_session(caller, Taking::those_on_the_host, [&](const Session& session) {
    const std::vector<UsedPage> all = host_pages(session, promotion);
    Miss miss = PageSwap::miss_for(arena_.lock(), 0, caller);
    miss.at_limit = promotion.may_borrow_headroom;
    miss.own_spaces = session.spaces();
    Bytes moved = 0;
    // All at once is fastest. If that does not fit, half as many are tried, and so on.
    std::span rest(all);
    std::vector<Range> promoted;
    for (std::size_t count = rest.size(); count > 0 && !rest.empty();) {
      const std::span some = rest.first(std::min(count, rest.size()));
      if (!promote_together(session, some, miss, promotion.keeps_copies)) {
        count = some.size() / 2;
        continue;
      }
      for (const UsedPage& each : some) moved += promoted.emplace_back(each.home.range).size;
      rest = rest.subspan(some.size());
    }
    if (promotion.keeps_copies) keep_copies(session, promoted);
    return moved;
  });
}

void Demotion::keep_copies(const Session& session, std::span<const Range> promoted) {
  const std::vector<Fingerprint> prints = swap_.fingerprints(session, promoted);
  for (std::size_t at = 0; at < prints.size(); ++at) cache_.keep_copy(promoted[at], prints[at]);
}

/// By address. Those that spilled are chosen first, because nobody has said that they are cold.
std::vector<Demotion::UsedPage> Demotion::host_pages(const Session& session,
                                                     const Promotion& promotion) {
  std::vector<Space*> spaces = session.spaces();
  std::ranges::stable_partition(spaces, [](Space* space) { return space->role == Role::spill; });
  std::vector<UsedPage> found;
  Bytes size = 0;
  const ArenaLock lock = arena_.lock();
  std::set<Address> staying = promotion.staying;
  lock->live().for_each([&](Address start, const Block& block) {
    if (!is_shared(block) || !may_be_on_host(block) || !session.has(area_of(block).space)) return;
    // Another process has mapped its pages.
    for (Address at = start; at < block.end(); at = lock->table().home_at(at).range.end()) {
      staying.insert(lock->table().home_at(at).range.start);
    }
  });
  for (const Space* space : spaces) {
    for (Area* area : space->areas(Backing::paged)) {
      for (const Range& stretch : area->backed_stretches()) {
        for (const Home& home : lock->table().homes_in(stretch)) {
          const bool stays = size >= promotion.most || staying.contains(home.range.start);
          if (home.place != Place::host || stays) continue;
          found.push_back({area, home});
          size += home.range.size;
        }
      }
    }
  }
  std::ranges::sort(found, {}, [](const UsedPage& each) { return each.home.range.start; });
  return found;
}

bool Demotion::promote_together(const Session& session, std::span<const UsedPage> pages, Miss miss,
                                bool keeps_copies) {
  std::vector<HostCopy> copies;
  std::vector<Slot> slots;
  for (const ArenaLock lock = arena_.lock(); const auto& [area, home, anchor] : pages) {
    copies.push_back({home.range, {}, &lock->table().page_at(home.range.start)});
    slots.push_back({home.range, planner_(lock).page_sizes().for_promoted(home.range.size), area});
    miss.size += home.range.size;
  }
  for (HostCopy& copy : copies) {
    if (!pages_.mapper.open_window(*copy.page)) return false;
    copy.start = copy.page->window;
  }
  const Grower::Steps steps{
      .decide = [&](const ArenaLock& lock) { return planner_(lock).for_slots(miss, slots, 0); },
      .finish =
          [&](const ArenaLock& lock, Block* /*none*/, Address /*none*/) {
            for (const Slot& slot : slots) lock->demoted().restore(slot.range);
          },
      .vacate =
          [&](const ArenaLock& lock) {
            for (const Slot& slot : slots) {
              cache_.put(lock->remove_pages(*slot.area, slot.range),
                         keeps_copies ? slot.range.start : Address{});
            }
          }};
  return swap_.to_device(session, miss, slots, copies, steps);
}

}  // namespace torch_pool
