#include "features/pauser.h"

#include <ranges>

#include "base/on_exit.h"

namespace torch_pool {
namespace {

/// The bytes that matter, by address. In a graph's pool that is all of them:
/// replays write their outputs into blocks that count as free.
std::vector<Range> contents_of(const Area& area) {
  std::vector<Range> contents;
  area.for_each_block([&](const Block& block) {
    if (block.state == BlockState::live || (area.space.is_retained() && block.is_backed())) {
      append_joined(contents, block.range());
    }
  });
  return contents;
}

bool overlaps_any(Range range, const std::vector<Range>& sorted) {
  const auto next = std::ranges::upper_bound(sorted, range.start, {}, &Range::end);
  return next != sorted.end() && next->overlaps(range);
}

/// Pages of one size in a row make one slot, which idle pages of any size may fill.
void append_slots(const Stash::Pages& pages, std::vector<Slot>& slots) {
  const Area* area = nullptr;
  for (const auto& [start, page] : pages) {
    if (std::exchange(area, page.area) != page.area || slots.back().range.end() != start ||
        slots.back().page != page.size) {
      slots.push_back({{start, 0}, page.size});
    }
    slots.back().range.size += page.size;
  }
}

}  // namespace

PauseReport Pauser::pause(Tag tag, Contents contents, const Caller& caller) {
  migrations_.wait_for_device(caller.stream, "pause");
  reclaimer_.release_idle_host_pages(caller);
  Migrations::Turn turn(migrations_, [&] {
    if (!arena_.is_paging())
      throw PauseError("pausing needs virtual memory management, which is off here");
    const std::vector<Space*> spaces = spaces_of(tag, Presence::present);
    refuse_shared_blocks(tag, spaces);
    return spaces;
  });
  // Other threads may have queued work until the spaces were taken from them.
  migrations_.wait_for_device(caller.stream, "pause");
  std::size_t with_contents = 0;
  std::vector<Departure> departures = departures_of(turn, contents, with_contents);
  const OnExit put_back([&] {
    for (Departure& each : departures) shelf_.put(std::move(each.host_pages));
  });
  find_host_memory(std::span(departures).first(with_contents));
  // Once its copies are queued, a pause cannot fail.
  mover_.demote(
      turn, departures,
      {.adopt = std::bind_front(&Pauser::give_up_pages, this), .may_leave_unmapped = true});

  PauseReport report;
  Arena::Lock lock = arena_.lock();
  for (Space* space : turn.spaces()) {
    report.released += stashes_[space].size;
    report.unmovable += space->plain.used;
    forget_idle_pages(*space, caller);
  }
  turn.finish(Presence::paused);
  return report;
}

/// The spaces of a region, or all of them, that have that presence.
std::vector<Space*> Pauser::spaces_of(Tag tag, Presence presence) {
  if (tag != nullptr) arena_.spaces().region(tag);
  std::vector<Space*> found;
  for (Space& space : arena_.spaces().all()) {
    if (space.presence == presence && (tag == nullptr || space.tag == tag)) found.push_back(&space);
  }
  if (!found.empty()) return found;
  throw PauseError(subject_of(tag) +
                   (presence == Presence::paused ? " is not paused" : " is paused already"));
}

void Pauser::refuse_shared_blocks(Tag tag, const std::vector<Space*>& spaces) const {
  arena_.live().for_each([&](Address /*start*/, const Block& block) {
    if (is_shared(block) && std::ranges::count(spaces, &area_of(block).space) > 0) {
      throw PauseError(
          "cannot pause " + subject_of(tag) + ": a tensor of " + format_size(block.size) +
          " in it was sent to another process, which has yet to open it or to drop it.");
    }
  });
}

std::vector<Departure> Pauser::departures_of(const Migrations::Turn& turn, Contents contents,
                                             std::size_t& with_contents) {
  std::vector<Departure> full;
  std::vector<Departure> empty;
  const Arena::Lock lock = arena_.lock();
  for (Space* space : turn.spaces()) {
    if (space->is_main()) arena_.loans().settle_all(pages_.table);
    for (Area* area : space->areas(Backing::paged)) {
      const auto kept = contents == Contents::keep ? contents_of(*area) : std::vector<Range>{};
      for (const Range& stretch : area->backed_stretches()) {
        for (const auto& [home, place] : pages_.table.homes_in(stretch)) {
          if (place == Place::host) continue;
          add_to_departures(overlaps_any(home, kept) ? full : empty, *area, home, {},
                            space->paged.held);
        }
      }
    }
  }
  with_contents = full.size();
  std::ranges::move(empty, std::back_inserter(full));
  return full;
}

/// Host pages for all of them or, where the driver makes none, pinned memory.
void Pauser::find_host_memory(std::span<Departure> departures) {
  Bytes size = 0;
  for (const Departure& each : departures) size += each.range.size;
  const auto take_pages = [&] {
    return surplus(size, shelf_.size()) <= pages_.driver.host_memory().spare() &&
           std::ranges::all_of(
               departures, [&](Departure& each) { return each.take_pages(shelf_, kUnlimited); });
  };
  bool has_pages = size == 0;
  // The shelf's pages may be of the wrong sizes, and take the room for others.
  for (bool is_worth_trying = true; is_worth_trying;) {
    const bool had_spares = shelf_.size() > 0;
    pages_.driver.attempt([&] { has_pages = has_pages || take_pages(); });
    if (has_pages) return;
    for (Departure& each : departures) {
      shelf_.put(std::exchange(each.host_pages, {}));
      each.copies.clear();
    }
    is_worth_trying = shelf_.release() && had_spares;
  }
  std::vector<std::vector<Range>> wanted;
  for (const Departure& each : departures) wanted.push_back({each.range});
  std::vector<std::vector<HostCopy>> copies = buffers_.assign(wanted);
  for (std::size_t at = 0; at < copies.size(); ++at) departures[at].copies = std::move(copies[at]);
}

void Pauser::give_up_pages(Departure& departure, PageSupply::Batch& batch) {
  const Area& area = *departure.area;
  const Bytes size = departure.range.size;
  Stash& stash = stashes_[&area.space];
  for (const Home& home : pages_.table.homes_in(departure.range)) {
    stash.pages.emplace(home.range.start, Stash::Page{home.range.size, &area});
  }
  stash.size += size;
  std::ranges::move(departure.copies, std::back_inserter(stash.copies));
  std::ranges::move(std::exchange(departure.host_pages, {}), std::back_inserter(stash.host_pages));
  pages_.supply.retire(pages_.table.take(departure.range), batch);
  pages_.budget.lend(&area.space, size);
  pages_.budget.note_release(size);
  arena_.ledger().count_released(area.space.id, area.size_class, size, Place::device);
  arena_.ledger().stats().paused_bytes.add(size);
}

/// Pages that hold nothing need not come back, unless a graph or a reservation counts on them.
void Pauser::forget_idle_pages(Space& space, const Caller& caller) {
  if (space.is_retained()) return;
  Stash& stash = stashes_[&space];
  const Bytes reserved = pages_.budget.lent_to(&space);
  for (Area* area : space.areas(Backing::paged)) {
    area->join_free_neighbours(Stream{}, [](const Block& /*idle*/) { return true; });
    for (Block* block : area->free_blocks(driver_.traits().granularity)) {
      std::vector<Range> forgotten;
      for (auto page = stash.pages.lower_bound(block->address);
           page != stash.pages.end() && page->first + page->second.size <= block->end() &&
           stash.size >= reserved + page->second.size;
           page = stash.pages.erase(page)) {
        append_joined(forgotten, {page->first, page->second.size});
        stash.size -= page->second.size;
      }
      for (const Range& range : std::views::reverse(forgotten)) {
        arena_.log(Action::unmap, range, *area, caller);
        area->punch(*block, range);
        area->footprint.held -= range.size;
        arena_.ledger().stats().paused_bytes.remove(range.size);
      }
    }
  }
}

Pauser::Attempt Pauser::try_resume(Tag tag, const Caller& caller) {
  migrations_.wait_for_device(caller.stream, "resume");
  if (const Attempt attempt = resume_in_turn(tag, caller); attempt.resumed) return attempt;
  // Released memory can come back as pages of the sizes that fit. Releasing may call a user's
  // allocator, so it happens between two turns. See Note [Tickets and foreign code].
  reclaimer_.release_idle(caller);
  return resume_in_turn(tag, caller);
}

Pauser::Attempt Pauser::resume_in_turn(Tag tag, const Caller& caller) {
  Migrations::Turn turn(migrations_, [&] { return spaces_of(tag, Presence::paused); });
  std::vector<Slot> slots;
  Arena::Lock lock = arena_.lock();
  Space& main = arena_.spaces().main();
  Miss miss{main.shared_from_this(),
            &main.area(Backing::paged, SizeClass::large),
            0,
            {Stream{}, caller.origin},
            true};
  for (Space* space : turn.spaces()) {
    forget_idle_pages(*space, caller);
    append_slots(stashes_[space].pages, slots);
    miss.size += stashes_[space].size;
  }
  // A job that pauses again and again would pay for the same moves, and for every small page, each
  // time. While there is room, it gets new pages that are large.
  const std::vector<Slot> large_slots =
      resumed_.contains(tag) ? with_large_pages(slots, turn.spaces()) : std::vector<Slot>{};
  lock.unlock();
  if (!large_slots.empty()) {
    Miss roomy = miss;
    roomy.at_limit = roomy.may_move = false;
    if (bring_back(turn, roomy, large_slots)) return {true, miss.size};
  }
  const bool resumed = bring_back(turn, miss, slots) ||
                       (grower_.find_unreported(miss, miss.size) && bring_back(turn, miss, slots));
  return {resumed, miss.size};
}

/// The same addresses, with large pages inside each large block that is live.
std::vector<Slot> Pauser::with_large_pages(const std::vector<Slot>& slots,
                                           const std::vector<Space*>& spaces) const {
  const Bytes unit = driver_.traits().granularity;
  std::map<Address, Slot> insides;  // By their ends.
  arena_.live().for_each([&](Address start, const Block& block) {
    const Bytes page = planner_.page_sizes().for_resumed(block.size);
    if (page == 0 || std::ranges::count(spaces, &area_of(block).space) == 0) return;
    const Address first{round_up(raw(start), unit)};
    const Address end{round_down(raw(block.end()), unit)};
    insides[end] = {{first, end - first}, page};
  });
  std::vector<Slot> result;
  for (const auto& [range, page] : slots) {
    for (Address at = range.start; at < range.end(); at = result.back().range.end()) {
      const auto next = insides.upper_bound(at);
      const Slot inside = next != insides.end() ? next->second : Slot{{range.end(), 0}};
      const bool is_inside = inside.range.start <= at;
      const Address end =
          std::min(range.end(), is_inside ? inside.range.end() : inside.range.start);
      result.push_back({{at, end - at}, is_inside ? inside.page : page});
    }
  }
  return result;
}

/// Puts pages and contents under all of the spaces or, if it returns false or throws, under none.
bool Pauser::bring_back(Migrations::Turn& turn, Miss& miss, std::span<const Slot> slots) {
  std::vector<HostCopy> copies;
  for (const Space* space : turn.spaces()) {
    std::ranges::copy(stashes_.at(space).copies, std::back_inserter(copies));
  }
  std::ranges::sort(copies, {}, [](const HostCopy& copy) { return copy.range.start; });
  const Grower::Steps steps{
      .decide =
          [&] {
            // The reservations rise again by what the spaces took along, so that much must be new.
            Bytes reserved = 0;
            for (const Space* space : turn.spaces()) reserved += pages_.budget.lent_to(space);
            return planner_.for_slots(miss, slots, reserved);
          },
      .finish = [&](Block* /*none*/, Address /*none*/) { close_stashes(turn); },
  };
  return mover_.promote(turn, miss, slots, copies, steps);
}

void Pauser::close_stashes(Migrations::Turn& turn) {
  Ledger& ledger = arena_.ledger();
  for (const Space* space : turn.spaces()) {
    Stash stash = std::move(stashes_.extract(space).mapped());
    shelf_.put(std::move(stash.host_pages));
    for (const auto& [start, page] : stash.pages) {
      ledger.count_gained(space->id, page.area->size_class, page.size, Place::device);
    }
    ledger.stats().paused_bytes.remove(stash.size);
    pages_.budget.take_back(space);
    resumed_.insert(space->tag);
  }
  turn.finish(Presence::present);
}

void Pauser::release_buffers() {
  const Migrations::Turn turn(migrations_, [] { return std::vector<Space*>{}; });
  shelf_.release();
  buffers_.release_unused();
}

void Pauser::release_everything() {
  for (auto& [space, stash] : stashes_) shelf_.put(std::move(stash.host_pages));
  shelf_.release();
}

const Stash::Pages& Pauser::absent_pages(const Space& space) const {
  static const Stash::Pages none;
  const auto found = stashes_.find(&space);
  return found != stashes_.end() ? found->second.pages : none;
}

}  // namespace torch_pool
