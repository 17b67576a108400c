#include "features/promoter.h"

namespace torch_pool {

Bytes Promoter::promote(const Migrations::Turn& turn, const Choice& choice, const Caller& caller) {
  const std::vector<OnHost> all = host_pages(turn, choice);
  Arena::Lock lock = arena_.lock();
  Space& main = arena_.spaces().main();
  Miss miss{main.shared_from_this(),
            &main.area(Backing::paged, SizeClass::large),
            0,
            {Stream{}, caller.origin},
            choice.may_borrow_headroom};
  lock.unlock();
  miss.own_spaces = turn.spaces();
  Bytes moved = 0;
  // All at once is fastest. If that does not fit, half as many are tried, and so on.
  std::span rest(all);
  for (std::size_t count = rest.size(); count > 0 && !rest.empty();) {
    const std::span some = rest.first(std::min(count, rest.size()));
    if (!promote_together(turn, some, miss)) {
      count = some.size() / 2;
      continue;
    }
    for (const OnHost& each : some) moved += each.home.size;
    rest = rest.subspan(some.size());
  }
  return moved;
}

/// By address. Those that spilled are chosen first, because nobody has said that they are cold.
std::vector<Promoter::OnHost> Promoter::host_pages(const Migrations::Turn& turn,
                                                   const Choice& choice) {
  std::vector<Space*> spaces = turn.spaces();
  std::ranges::stable_partition(spaces, [](Space* space) { return space->role == Role::spill; });
  std::vector<OnHost> found;
  Bytes size = 0;
  const Arena::Lock lock = arena_.lock();
  for (const Space* space : spaces) {
    for (Area* area : space->areas(Backing::paged)) {
      for (const Range& stretch : area->backed_stretches()) {
        for (const auto& [home, place] : pages_.table.homes_in(stretch)) {
          if (place != Place::host || choice.staying.contains(home.start) || size >= choice.most)
            continue;
          found.push_back({area, home, &pages_.table.page_at(home.start)});
          size += home.size;
        }
      }
    }
  }
  std::ranges::sort(found, {}, [](const OnHost& each) { return each.home.start; });
  return found;
}

bool Promoter::promote_together(const Migrations::Turn& turn, std::span<const OnHost> pages,
                                Miss miss) {
  std::vector<HostCopy> copies;
  for (const auto& [area, home, page] : pages) {
    if (!pages_.mapper.open_window(*page)) return false;
    copies.push_back({home, page->window, page});
  }
  std::vector<Slot> slots;
  Arena::Lock lock = arena_.lock();
  for (const auto& [area, home, page] : pages) {
    slots.push_back({home, planner_.page_sizes().for_promoted(home.size)});
    miss.size += home.size;
  }
  lock.unlock();
  const auto vacate = [&] {
    for (const auto& [area, home, page] : pages) {
      pages_.shelf.put(pages_.table.take(home));
      arena_.remove_held(*area, home.size, Place::host);
      arena_.add_held(*area, home.size);
    }
  };
  const auto finish = [&](Block* /*none*/, Address /*none*/) {
    for (const OnHost& each : pages) arena_.demoted().restore(each.home);
  };
  return mover_.promote(turn, miss, slots, copies,
                        {.decide = [&] { return planner_.for_slots(miss, slots, 0); },
                         .finish = finish,
                         .vacate = vacate});
}

}  // namespace torch_pool
