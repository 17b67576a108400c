#include "host/pause.h"

#include <ranges>

#include "base/on_exit.h"

namespace torch_pool {
namespace {

/// The spaces of a region, or all of them, that have that presence.
std::vector<Space*> spaces_of(const ArenaLock& lock, Tag tag, Presence presence) {
  if (tag != nullptr) lock->spaces().region(tag);
  std::vector<Space*> found;
  for (Space& space : lock->spaces().all()) {
    if (space.presence == presence && (tag == nullptr || space.tag == tag)) found.push_back(&space);
  }
  if (!found.empty()) return found;
  throw PauseError(subject_of(tag) +
                   (presence == Presence::paused ? " is not paused" : " is paused already"));
}

std::vector<Space*> spaces_to_pause(const ArenaLock& lock, Tag tag) {
  if (!lock->is_paging())
    throw PauseError("pausing needs virtual memory management, which is off here");
  std::vector<Space*> spaces = spaces_of(lock, tag, Presence::present);
  lock->live().for_each([&](Address /*start*/, const Block& block) {
    if (is_shared(block) && std::ranges::count(spaces, &area_of(block).space) > 0) {
      throw PauseError(
          "cannot pause " + subject_of(tag) + ": a tensor of " + format_size(block.size) +
          " in it was sent to another process, which has yet to open it or to drop it.");
    }
  });
  return spaces;
}

/// The bytes that matter, by address. In a graph's pool that is all of them, because replays write
/// their outputs into blocks that count as free.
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

/// The device pages of `spaces`, and how many of the ranges, at the front, have contents to keep.
std::pair<std::vector<Outgoing>, std::size_t> outgoing_of(const ArenaLock& lock,
                                                          const std::vector<Space*>& spaces,
                                                          Contents contents) {
  std::vector<Outgoing> full;
  std::vector<Outgoing> empty;
  for (Space* space : spaces) {
    if (space->is_main()) lock->loans().make_all_permanent();
    for (Area* area : space->areas(Backing::paged)) {
      const auto kept = contents == Contents::keep ? contents_of(*area) : std::vector<Range>{};
      for (const Range& stretch : area->backed_stretches()) {
        for (const auto& [home, place] : lock->table().homes_in(stretch)) {
          if (place == Place::host) continue;
          add_outgoing(overlaps_any(home, kept) ? full : empty, *area, home, {}, space->paged.held);
        }
      }
    }
  }
  const std::size_t with_contents = full.size();
  std::ranges::move(empty, std::back_inserter(full));
  return {std::move(full), with_contents};
}

bool is_mapped_in_place(const HostCopy& copy) {
  return copy.page != nullptr && std::ranges::count(copy.page->mappings, copy.range.start) > 0;
}

/// Pages of one size in a row make one slot, which idle pages of any size may fill.
void append_slots(const AbsentPages& pages, std::vector<Slot>& slots) {
  for (const auto& [start, page] : pages) {
    if (slots.empty() || slots.back().area != page.area || slots.back().range.end() != start ||
        slots.back().page != page.size) {
      slots.push_back({{start, 0}, page.size, page.area});
    }
    slots.back().range.size += page.size;
  }
}

}  // namespace

PauseReport Pause::pause(Tag tag, Contents contents, const Caller& caller) {
  swap_.wait_for_device_to("pause", caller.stream);
  reclaimer_.release_idle_host_pages(caller);
  if (contents == Contents::keep) make_host_pages(tag);
  PauseReport report;
  hold_([&] { report = swap_out(tag, contents, caller); });
  return report;
}

void Pause::make_host_pages(Tag tag) {
  if (cache_.spare_bytes(HostUse::pausing) > 0) return;
  std::optional<Session> session;
  session.emplace(swap_, [&](const ArenaLock& lock) { return spaces_to_pause(lock, tag); });
  auto [outgoing, with_contents] = outgoing_of(arena_.lock(), session->spaces(), Contents::keep);
  session.reset();
  if (take_host_pages(std::span(outgoing).first(with_contents))) put_back_host_pages(outgoing);
}

PauseReport Pause::swap_out(Tag tag, Contents contents, const Caller& caller) {
  Session session(swap_, [&](const ArenaLock& lock) { return spaces_to_pause(lock, tag); });
  // Other threads may have queued work until the spaces were taken from them.
  swap_.wait_for_device_to("pause", caller.stream);
  auto [outgoing, with_contents] = outgoing_of(arena_.lock(), session.spaces(), contents);
  const OnExit put_back([this, &outgoing = outgoing] { put_back_host_pages(outgoing); });
  find_host_memory(std::span(outgoing).first(with_contents));
  // Once its copies are queued, a pause cannot fail.
  swap_.to_host(
      session, outgoing,
      {.adopt = std::bind_front(&Pause::give_up_pages, this), .may_leave_unmapped = true});

  PauseReport report;
  const ArenaLock lock = arena_.lock();
  for (Space* space : session.spaces()) {
    Paused& paused = paused_(lock)[space];
    paused.is_unreadable =
        contents == Contents::discard || !std::ranges::all_of(paused.copies, is_mapped_in_place);
    report.released += paused.size;
    report.unmovable += space->plain.used;
    forget_idle_pages(lock, *space, caller);
  }
  session.finish(lock, Presence::paused);
  return report;
}

bool Pause::take_host_pages(std::span<Outgoing> outgoing) {
  constexpr HostUse kUse = HostUse::pausing;
  Bytes size = 0;
  for (const Outgoing& each : outgoing) size += each.range.size;
  const auto take = [&](Outgoing& each) { return each.take_pages(cache_, kUse, kUnlimited); };
  const Bytes spares = cache_.spare_bytes(kUse) + cache_.spare_bytes(HostUse::offloading);
  bool has_pages = size == 0;
  pages_.driver.attempt([&] {
    has_pages = has_pages || (surplus(size, spares) <= pages_.driver.host_memory().spare() &&
                              std::ranges::all_of(outgoing, take));
  });
  if (!has_pages) put_back_host_pages(outgoing);
  return has_pages;
}

void Pause::put_back_host_pages(std::span<Outgoing> outgoing) {
  for (Outgoing& each : outgoing) {
    cache_.put(std::exchange(each.host_pages, {}));
    each.copies.clear();
  }
}

/// Host pages for all of them or, where the driver makes none, pinned memory.
void Pause::find_host_memory(std::span<Outgoing> outgoing) {
  // The spare pages may be of the wrong sizes, and take the room for others.
  for (bool is_worth_trying = true; is_worth_trying;) {
    const bool had_spares = cache_.spare_bytes(HostUse::pausing) > 0;
    if (take_host_pages(outgoing)) return;
    is_worth_trying = cache_.release(HostUse::pausing) && had_spares;
  }
  std::vector<std::vector<Range>> wanted;
  for (const Outgoing& each : outgoing) wanted.push_back({each.range});
  std::vector<std::vector<HostCopy>> copies = pinned_.assign(wanted);
  for (std::size_t at = 0; at < copies.size(); ++at) outgoing[at].copies = std::move(copies[at]);
}

void Pause::give_up_pages(const ArenaLock& lock, Outgoing& outgoing, PageSupply::Batch& batch) {
  const Area& area = *outgoing.area;
  const Bytes size = outgoing.range.size;
  Paused& paused = paused_(lock)[&area.space];
  for (const Home& home : lock->table().homes_in(outgoing.range)) {
    paused.pages.emplace(home.range.start, AbsentPage{home.range.size, &area});
  }
  paused.size += size;
  std::ranges::move(outgoing.copies, std::back_inserter(paused.copies));
  std::ranges::move(std::exchange(outgoing.host_pages, {}), std::back_inserter(paused.host_pages));
  pages_.supply.retire(lock->remove_pages(area, outgoing.range), batch);
  lock->add_paused(area, size);
  lock->budget().pause_floor(&area.space, size);
}

/// Pages that hold nothing need not come back, unless a graph or a reservation counts on them.
void Pause::forget_idle_pages(const ArenaLock& lock, Space& space, const Caller& caller) {
  if (space.is_retained()) return;
  Paused& paused = paused_(lock)[&space];
  const Bytes reserved = lock->budget().floor_of_paused(&space);
  for (Area* area : space.areas(Backing::paged)) {
    area->join_free_neighbours(Stream{}, [](const Block& /*idle*/) { return true; });
    for (Block* block : area->free_blocks(pages_.driver.traits().granularity)) {
      std::vector<Range> forgotten;
      for (auto page = paused.pages.lower_bound(block->address);
           page != paused.pages.end() && page->first + page->second.size <= block->end() &&
           paused.size >= reserved + page->second.size;
           page = paused.pages.erase(page)) {
        append_joined(forgotten, {page->first, page->second.size});
        paused.size -= page->second.size;
      }
      for (const Range& range : std::views::reverse(forgotten)) {
        lock->log(Action::unmap, range, *area, caller);
        area->punch(*block, range);
        lock->remove_paused(*area, range.size);
      }
    }
  }
}

Pause::Attempt Pause::try_resume(Tag tag, const Caller& caller) {
  swap_.wait_for_device_to("resume", caller.stream);
  Attempt attempt;
  const auto swap_in = [&] { attempt = resume_once(tag, caller); };
  hold_(swap_in);
  if (attempt.resumed) return attempt;
  // Released memory can come back as pages of the sizes that fit. Releasing may call a user's
  // allocator, so it happens between two sessions. See Note [Tickets and foreign code].
  reclaimer_.release_idle(caller);
  hold_(swap_in);
  return attempt;
}

Pause::Attempt Pause::resume_once(Tag tag, const Caller& caller) {
  Session session(swap_,
                  [&](const ArenaLock& lock) { return spaces_of(lock, tag, Presence::paused); });
  std::vector<Slot> slots;
  ArenaLock lock = arena_.lock();
  Miss miss = PageSwap::miss_for(lock, 0, caller);
  for (Space* space : session.spaces()) {
    forget_idle_pages(lock, *space, caller);
    append_slots(paused_(lock)[space].pages, slots);
    miss.size += paused_(lock)[space].size;
  }
  // A job that pauses again and again would pay for the same moves, and for every small page, each
  // time. While there is room, it gets new pages that are large.
  const std::vector<Slot> large_slots =
      resumed_(lock).contains(tag) ? with_large_pages(lock, session, slots) : std::vector<Slot>{};
  lock.unlock();
  Miss roomy = miss;
  roomy.at_limit = roomy.may_move = false;
  const bool resumed =
      (!large_slots.empty() && bring_back(session, roomy, large_slots)) ||
      bring_back(session, miss, slots) ||
      (grower_.find_unreported(miss, miss.size) && bring_back(session, miss, slots));
  return {resumed, miss.size};
}

/// The same addresses, with large pages inside each large block that is live.
std::vector<Slot> Pause::with_large_pages(const ArenaLock& lock, const Session& session,
                                          const std::vector<Slot>& slots) {
  const Bytes unit = pages_.driver.traits().granularity;
  std::map<Address, Slot> insides;  // By their ends.
  lock->live().for_each([&](Address start, const Block& block) {
    const Bytes page = planner_(lock).page_sizes().for_resumed(block.size);
    if (page == 0 || !session.has(area_of(block).space)) return;
    const Address first{round_up(raw(start), unit)};
    const Address end{round_down(raw(block.end()), unit)};
    insides[end] = {{first, end - first}, page};
  });
  std::vector<Slot> result;
  for (const auto& [range, page, area] : slots) {
    for (Address at = range.start; at < range.end(); at = result.back().range.end()) {
      const auto next = insides.upper_bound(at);
      const Slot inside = next != insides.end() ? next->second : Slot{{range.end(), 0}};
      const bool is_inside = inside.range.start <= at;
      const Address end =
          std::min(range.end(), is_inside ? inside.range.end() : inside.range.start);
      result.push_back({{at, end - at}, is_inside ? inside.page : page, area});
    }
  }
  return result;
}

/// Puts pages and contents under all of the spaces or, if it returns false or throws, under none.
bool Pause::bring_back(Session& session, Miss& miss, std::span<const Slot> slots) {
  std::vector<HostCopy> copies;
  for (const ArenaLock lock = arena_.lock(); const Space* space : session.spaces()) {
    std::ranges::copy(paused_(lock).at(space).copies, std::back_inserter(copies));
  }
  std::ranges::sort(copies, {}, [](const HostCopy& copy) { return copy.range.start; });
  const auto decide = [&](const ArenaLock& lock) {
    // The reservations rise again by what the spaces took along, so that much must be new.
    Bytes reserved = 0;
    for (const Space* space : session.spaces()) reserved += lock->budget().floor_of_paused(space);
    return planner_(lock).for_slots(miss, slots, reserved);
  };
  const auto finish = [&](const ArenaLock& lock, Block* /*none*/, Address /*none*/) {
    for (const Space* space : session.spaces()) end_pause(lock, *space);
    session.finish(lock, Presence::present);
  };
  return swap_.to_device(session, miss, slots, copies, {decide, finish});
}

void Pause::end_pause(const ArenaLock& lock, const Space& space) {
  Paused paused = std::move(paused_(lock).extract(&space).mapped());
  cache_.put(std::move(paused.host_pages));
  for (const auto& [start, page] : paused.pages) lock->remove_paused(*page.area, page.size);
  lock->budget().resume_floor(&space);
  resumed_(lock).insert(space.tag);
}

void Pause::release_memory() {
  const Session session(swap_, [](const ArenaLock& /*lock*/) { return std::vector<Space*>{}; });
  cache_.release(HostUse::pausing);
  pinned_.release_unused();
}

void Pause::release_everything() {
  for (const ArenaLock lock = arena_.lock(); auto& [space, paused] : paused_(lock)) {
    cache_.put(std::move(paused.host_pages));
  }
  cache_.release(HostUse::pausing);
}

bool Pause::is_unreadable(const ArenaLock& lock, const Space* space) {
  return std::ranges::any_of(paused_(lock), [&](const auto& each) {
    return (space == nullptr || each.first == space) && each.second.is_unreadable;
  });
}

const AbsentPages& Pause::absent_pages(const ArenaLock& lock, const Space& space) {
  static const AbsentPages none;
  const auto found = paused_(lock).find(&space);
  return found != paused_(lock).end() ? found->second.pages : none;
}

}  // namespace torch_pool
