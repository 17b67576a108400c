#include "features/pauser.h"

#include <ranges>

namespace torch_pool {
namespace {

/// The device pages of a space, by address.
Stash::Pages device_pages_of(const Space& space, const PageTable& table) {
  Stash::Pages pages;
  for (const Area* area : space.areas(Backing::paged)) {
    for (const Range& stretch : area->backed_stretches()) {
      for (const auto& [home, place] : table.homes_in(stretch)) {
        if (place == Place::device) pages.emplace(home.start, Stash::Page{home.size, area});
      }
    }
  }
  return pages;
}

/// The bytes in `pages` that matter, by address. In a graph's pool that is all of them: replays
/// write their outputs into blocks that count as free.
std::vector<Range> contents_of(const Space& space, const Stash::Pages& pages) {
  std::vector<Range> blocks;
  for (const Area* area : space.areas(Backing::paged)) {
    area->for_each_block([&](const Block& block) {
      if (block.state == BlockState::live || (space.is_retained() && block.is_backed())) {
        blocks.push_back(block.range());
      }
    });
  }
  std::ranges::sort(blocks, {}, &Range::start);
  std::vector<Range> contents;
  for (const Range& block : blocks) {
    auto page = pages.upper_bound(block.start);
    if (page != pages.begin()) --page;
    for (; page != pages.end() && page->first < block.end(); ++page) {
      const Range home{page->first, page->second.size};
      if (home.overlaps(block)) append_joined(contents, block.within(home));
    }
  }
  return contents;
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
  for (Leaving& leaving : start_saving(turn, contents)) give_up_pages(leaving);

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
      throw PauseError("cannot pause " + subject_of(tag) + ": a tensor of " +
                       format_size(block.size) +
                       " in it was sent to another process. Drop it on both sides first.");
    }
  });
}

/// Queues every copy to the host. This is the last step of a pause that can fail.
std::vector<Pauser::Leaving> Pauser::start_saving(const Migrations::Turn& turn, Contents contents) {
  std::vector<Leaving> all;
  std::vector<std::vector<Range>> wanted;
  Arena::Lock lock = arena_.lock();
  for (Space* space : turn.spaces()) {
    if (space->is_main()) arena_.loans().settle_all(pages_.table);
    const Leaving& leaving =
        all.emplace_back(Leaving{space, device_pages_of(*space, pages_.table)});
    wanted.push_back(contents == Contents::keep ? contents_of(*space, leaving.pages)
                                                : std::vector<Range>{});
  }
  lock.unlock();
  std::vector<std::vector<Saved>> saved = buffers_.assign(wanted);
  try {
    for (std::size_t at = 0; at < all.size(); ++at) {
      all[at].saved = std::move(saved[at]);
      all[at].progress = queue_copies(all[at].saved, turn.stream());
    }
  } catch (const DriverError&) {
    turn.wait_for_copies();
    throw;
  }
  return all;
}

std::vector<Pauser::CopiedUpTo> Pauser::queue_copies(const std::vector<Saved>& saved,
                                                     Stream stream) {
  std::vector<CopiedUpTo> progress{
      {saved.empty() ? Address{kUnlimited} : saved[0].range.start, nullptr}};
  for (auto part = saved.begin(); part != saved.end(); ++part) {
    driver_.copy(stream, part->copy, part->range);
    const auto next = std::next(part);
    if (next != saved.end() && next->buffer == part->buffer) continue;
    progress.push_back({next != saved.end() ? next->range.start : Address{kUnlimited},
                        std::make_shared<Event>(driver_, driver_.record_event(stream))});
  }
  return progress;
}

/// Releases each page as soon as its bytes have been copied.
void Pauser::give_up_pages(Leaving& leaving) {
  Arena::Lock lock = arena_.lock();
  Stash& stash = stashes_[leaving.space];
  stash.saved = std::move(leaving.saved);
  lock.unlock();
  auto next = leaving.pages.begin();
  for (const CopiedUpTo& copied : leaving.progress) {
    if (copied.event) driver_.insist([&] { copied.event->host_wait(); });
    PageSupply::Batch batch;
    lock.lock();
    for (; next != leaving.pages.end() && next->first + next->second.size <= copied.address;
         ++next) {
      const auto& [size, area] = next->second;
      pages_.supply.retire(pages_.table.take({next->first, size}), batch);
      stash.pages.insert(*next);
      stash.size += size;
      pages_.budget.lend(leaving.space, size);
      pages_.budget.note_release(size);
      arena_.ledger().count_released(area->space.id, area->size_class, size, Place::device);
      arena_.ledger().stats().paused_bytes.add(size);
    }
    lock.unlock();
    pages_.supply.release(std::move(batch));
  }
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
  if (bring_back(turn, miss, slots)) return {true, miss.size};
  // Released memory can come back as pages of the sizes that fit.
  reclaimer_.release_idle(caller);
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
  const Grower::Steps steps{
      .decide =
          [&] {
            // The reservations rise again by what the spaces took along, so that much must be new.
            Bytes reserved = 0;
            for (const Space* space : turn.spaces()) reserved += pages_.budget.lent_to(space);
            return planner_.for_slots(miss, slots, reserved);
          },
      .finish = [&](Block* /*none*/, Address /*none*/) { close_stashes(turn); },
      .fill =
          [&](Range range) {
            for (const Space* space : turn.spaces()) {
              stashes_.at(space).copy_back(driver_, turn.stream(), range);
            }
          },
      .wait_for_copies = [&] { turn.wait_for_copies(); },
  };
  // A paused block must not lead to pages that have gone back to their other homes.
  const auto unmap_slots = [&] {
    for (const Slot& slot : slots) driver_.insist([&] { pages_.mapper.unmap(slot.range); });
  };
  try {
    if (grower_.grow(miss, steps)) return true;
  } catch (const DriverError&) {
    unmap_slots();
    throw;
  }
  unmap_slots();
  return false;
}

void Pauser::close_stashes(Migrations::Turn& turn) {
  Ledger& ledger = arena_.ledger();
  for (const Space* space : turn.spaces()) {
    const Stash stash = std::move(stashes_.extract(space).mapped());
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
  buffers_.release_unused();
}

const Stash::Pages& Pauser::absent_pages(const Space& space) const {
  static const Stash::Pages none;
  const auto found = stashes_.find(&space);
  return found != stashes_.end() ? found->second.pages : none;
}

}  // namespace torch_pool
