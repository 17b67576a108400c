#include "features/mover.h"

#include <bit>

namespace torch_pool {
namespace {

/// Small enough that the first pages are swapped while the later ones are copied.
constexpr Bytes kDepartureSize = 64 * kMiB;
/// Mapping a host page takes as long as copying 16 MiB, on top of what its bytes take. So a large
/// move gets larger ones, though each can only come back whole.
constexpr Bytes kHostPagesPerMove = 16;
constexpr Bytes kLargestHostPage = 128 * kMiB;

}  // namespace

bool Departure::take_pages(HostShelf& shelf, Bytes room) {
  host_pages = shelf.take(range.size, room, largest_page);
  Address at = range.start;
  for (const auto& [page, grant] : host_pages) {
    copies.push_back({{at, page->size}, page->window, page.get()});
    at = at + page->size;
  }
  return !host_pages.empty();
}

void add_to_departures(std::vector<Departure>& departures, Area& area, Range home, Address anchor,
                       Bytes whole) {
  const Bytes page = std::clamp(std::bit_floor(whole / kHostPagesPerMove), HostShelf::kUsualPage,
                                kLargestHostPage);
  // Two ranges of a heap may adjoin, but no block or page spans both.
  if (departures.empty() || departures.back().area != &area ||
      departures.back().range.end() != home.start || area.ranges().contains(home.start) ||
      departures.back().range.size >= std::max(kDepartureSize, page)) {
    departures.push_back({&area, {home.start, 0}, anchor, page});
  }
  departures.back().range.size += home.size;
}

void Mover::demote(const Migrations::Turn& turn, std::span<Departure> departures,
                   const Demotion& how) {
  Events copied;
  try {
    copied = queue_copies(turn, departures);
  } catch (const DriverError&) {
    turn.wait_for_copies();
    throw;
  }
  for (std::size_t at = 0; at < departures.size(); ++at) {
    Departure& departure = departures[at];
    if (copied[at]) driver_.insist([&] { copied[at]->host_wait(); });
    if (!how.prepare(departure)) break;
    if (!map_in_place(departure.copies) && !how.may_leave_unmapped) {
      map_device_pages_again(departure.range);
      break;
    }
    PageSupply::Batch batch;
    Arena::Lock lock = arena_.lock();
    how.adopt(departure, batch);
    lock.unlock();
    pages_.supply.release(std::move(batch));
  }
  turn.wait_for_copies();
}

Events Mover::queue_copies(const Migrations::Turn& turn, std::span<const Departure> departures) {
  Events copied;
  for (const Departure& departure : departures) {
    for (const HostCopy& copy : departure.copies) {
      driver_.copy(turn.stream(), copy.start, copy.range);
    }
    copied.push_back(departure.copies.empty()
                         ? nullptr
                         : std::make_shared<Event>(driver_, driver_.record_event(turn.stream())));
  }
  return copied;
}

bool Mover::map_in_place(std::span<const HostCopy> copies) {
  std::vector<Mapper::Mapping> wanted;
  for (const HostCopy& copy : copies) {
    if (copy.page != nullptr) wanted.push_back({copy.range.start, copy.page});
  }
  const ActivityLog::Timer timer(pages_.activity);
  return driver_.attempt([&] { driver_.insist([&] { pages_.mapper.map(wanted); }); });
}

void Mover::map_device_pages_again(Range range) {
  std::vector<Mapper::Mapping> wanted;
  Arena::Lock lock = arena_.lock();
  for (const Home& home : pages_.table.homes_in(range)) {
    wanted.push_back({home.range.start, &pages_.table.page_at(home.range.start)});
  }
  lock.unlock();
  driver_.insist([&] { pages_.mapper.map(wanted); });
}

bool Mover::promote(const Migrations::Turn& turn, Miss& miss, std::span<const Slot> slots,
                    std::span<const HostCopy> copies, Grower::Steps steps) {
  bool has_begun = false;
  steps.decide = [&, decide = steps.decide] {
    Decision next = decide();
    has_begun = has_begun || std::holds_alternative<BackingPlan>(next);
    return next;
  };
  steps.fill = [&](Range range) { copy_back(driver_, turn.stream(), copies, range); };
  steps.wait_for_copies = [&] { turn.wait_for_copies(); };
  // A block must not lead to pages that have gone back to their other homes.
  const auto undo = [&] {
    if (!has_begun) return;
    for (const Slot& slot : slots) driver_.insist([&] { pages_.mapper.unmap(slot.range); });
    if (!map_in_place(copies)) throw DriverError("host pages cannot be mapped again");
  };
  bool has_grown = false;
  try {
    has_grown = grower_.grow(miss, steps);
  } catch (const DriverError&) {
    undo();
    throw;
  }
  if (!has_grown) undo();
  return has_grown;
}

}  // namespace torch_pool
