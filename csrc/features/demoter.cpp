#include "features/demoter.h"

#include "base/on_exit.h"

namespace torch_pool {

Bytes Demoter::demote(const Migrations::Turn& turn, std::vector<ColdPage> cold, bool is_limited) {
  std::vector<Departure> departures = with_host_pages(std::move(cold), is_limited);
  const OnExit put_back([&] {
    for (Departure& each : departures) pages_.shelf.put(std::move(each.host_pages));
  });
  Bytes moved = 0;
  // Device pages that a reservation needs stay in the pool, idle, at these addresses.
  std::optional<Range> elsewhere;
  const auto prepare = [&](const Departure& departure) {
    const Bytes size = departure.range.size;
    if (const Arena::Lock lock = arena_.lock();
        arena_.reservable_bytes() >= pages_.budget.floor() + size) {
      return true;
    }
    const std::optional<Address> start = map_elsewhere(departure.range);
    if (start) elsewhere = Range{*start, size};
    return start.has_value();
  };
  const auto finish = [&](Departure& departure, PageSupply::Batch& batch) {
    const Bytes size = departure.range.size;
    Pages device_pages = pages_.table.take(departure.range);
    arena_.remove_held(*departure.area, size);
    if (const std::optional<Range> range = std::exchange(elsewhere, std::nullopt)) {
      keep_idle(std::move(device_pages), *range);
    } else {
      pages_.supply.retire(std::move(device_pages), batch);
      pages_.budget.note_release(size);
    }
    adopt(departure);
    moved += size;
  };
  mover_.demote(turn, departures, {finish, prepare});
  if (const std::optional<Range> unused = elsewhere) pages_.mapper.free_addresses(*unused);
  return moved;
}

std::vector<Departure> Demoter::with_host_pages(std::vector<ColdPage> cold, bool is_limited) {
  const auto room = [&] { return is_limited ? pages_.budget.room_on_host() : kUnlimited; };
  std::vector<Departure> departures;
  Arena::Lock lock = arena_.lock();
  // What does not fit under the limit is the warmest.
  const Bytes most = std::max(room(), room() + pages_.shelf.size());
  Bytes whole = 0;
  std::erase_if(cold, [&](const ColdPage& page) {
    if (page.home.place == Place::host || page.home.range.size > most - whole) return true;
    whole += page.home.range.size;
    return false;
  });
  std::ranges::sort(cold, {}, [](const ColdPage& page) { return page.home.range.start; });
  for (const auto& [area, home, anchor] : cold) {
    add_to_departures(departures, *area, home.range, anchor, whole);
  }
  lock.unlock();
  const auto take_pages = [&](Departure& departure) {
    lock.lock();
    const Bytes left = room();
    lock.unlock();
    bool has_taken = false;
    pages_.driver.attempt([&] { has_taken = departure.take_pages(pages_.shelf, left); });
    return has_taken;
  };
  const auto first_without = std::ranges::find_if_not(departures, [&](Departure& departure) {
    if (take_pages(departure)) return true;
    pages_.shelf.release();  // Its pages may be too large.
    return take_pages(departure);
  });
  departures.erase(first_without, departures.end());
  return departures;
}

std::optional<Address> Demoter::map_elsewhere(Range range) {
  std::optional<Address> start;
  pages_.driver.attempt([&] { start = pages_.driver.reserve_addresses(range.size); });
  if (!start) return std::nullopt;
  std::vector<Mapper::Mapping> wanted;
  Arena::Lock lock = arena_.lock();
  for (const auto& [home, place] : pages_.table.homes_in(range)) {
    wanted.push_back({*start + (home.start - range.start), &pages_.table.page_at(home.start)});
  }
  lock.unlock();
  if (pages_.driver.attempt([&] { pages_.mapper.map(wanted); })) return start;
  pages_.mapper.free_addresses({*start, range.size});
  return std::nullopt;
}

void Demoter::keep_idle(Pages pages, Range range) {
  Area& area = arena_.spaces().main().area(Backing::paged, SizeClass::large);
  Address at = range.start;
  for (std::unique_ptr<Page>& page : pages) {
    const Bytes size = page->size;
    pages_.table.put(std::exchange(at, at + size), std::move(page));
  }
  pages_.budget.add_addresses(range.size);
  area.add_segment(range, Stream{});
  arena_.add_held(area, range.size);
  arena_.log(Action::map, range, area, {});
}

/// Gives the host pages their homes.
void Demoter::adopt(Departure& departure) {
  Area& area = *departure.area;
  Block* near = arena_.live().find(departure.anchor);
  if (near == nullptr) near = area.block_at(departure.range.start);
  Address at = departure.range.start;
  for (HostPage& each : std::exchange(departure.host_pages, {})) {
    const Range home{at, each.page->size};
    pages_.table.put(at, std::move(each.page));
    arena_.demoted().add(home, *near);
    at = home.end();
  }
  arena_.add_held(area, departure.range.size, Place::host);
}

void Demoter::collect_idle(Epoch passed) {
  const Arena::Lock lock = arena_.lock();
  for (const DemotedPages::Entry& idle : arena_.demoted().take_idle(passed)) {
    arena_.log(Action::unmap, idle.home, *idle.area, {});
    arena_.remove_held(*idle.area, idle.home.size, Place::host);
    pages_.shelf.put(pages_.table.take(idle.home));
  }
}

}  // namespace torch_pool
