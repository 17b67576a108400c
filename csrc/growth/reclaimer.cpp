#include "growth/reclaimer.h"

#include <deque>
#include <ranges>

namespace torch_pool {
namespace {

/// The statistics of private pools outlive them, but a job may capture graphs without end.
constexpr std::size_t kMostPoolsRemembered = 1024;

}  // namespace

/// A segment that has left its heap.
struct Reclaimer::Segment {
  std::shared_ptr<Space> space;
  Area* area = nullptr;
  Range range;
  std::int32_t serial = 0;
  Grant grant;
};

bool Reclaimer::collect_pending() {
  if (order_.pending.empty()) return false;
  order_.pending.poll();
  const ArenaLock lock = arena_.lock();
  const std::vector<Block*> finished = order_.pending.take_finished();
  for (Block* block : finished) lock->finish_pending(*block);
  return !finished.empty();
}

bool Reclaimer::drain() {
  if (order_.captures.any()) return false;
  collect_pending();
  if (!order_.timeline.synchronize()) return false;
  order_.pending.wait_for_all();
  activity_.count(&Activity::host_waits);
  collect_pending();
  return true;
}

void Reclaimer::drain_if_useful(const PoolId& only) {
  if (could_gain_by_waiting(only)) drain();
}

bool Reclaimer::could_gain_by_waiting(const PoolId& only) {
  const ArenaLock lock = arena_.lock();
  const std::vector<Area*> areas = lock->spaces().giving_areas(std::nullopt, only);
  if (areas.empty() && only != kMainPool) return false;
  // Free neighbours that belong to different streams may make up a whole page between them.
  const auto beside_free = [](const Block* block) {
    return block->after != nullptr && block->after->is_free();
  };
  return !order_.pending.empty() || std::ranges::any_of(areas, [&](const Area* area) {
    return idle_bytes(*area, lock->table()) > 0 ||
           std::ranges::any_of(area->free_blocks(), beside_free);
  });
}

void Reclaimer::release_idle(const Caller& caller, const PoolId& only) {
  release_idle_pages(caller, only);
  release_segments(caller, only);
}

void Reclaimer::release_idle_pages(const Caller& caller, const PoolId& only) {
  join_clean_neighbours(caller.stream, only);
  release_pages(only, kUnlimited, caller);
  if (only == kMainPool) arena_.lock()->loans().forget_idle();
  release_addresses([&](const Area& area) { return only == kMainPool || area.space.id == only; });
  pages_.supply.wait_for_holders();
}

void Reclaimer::release_idle_host_pages(const Caller& caller) {
  if (arena_.lock()->ledger().on_host() == 0) return;
  join_clean_neighbours(caller.stream, kSpillPool);
  release_pages(kSpillPool, kUnlimited, caller, Place::host);
}

void Reclaimer::join_clean_neighbours(Stream stream, const PoolId& only) {
  const Stream owner = order_.lasting_or_default(stream);
  const ArenaLock lock = arena_.lock();
  const Epoch passed = order_.timeline.passed();
  for (Area* area : lock->spaces().giving_areas(std::nullopt, only)) {
    area->join_free_neighbours(owner, [&](const Block& block) { return block.epoch <= passed; });
  }
}

Bytes Reclaimer::release_pages(const PoolId& only, Bytes most, const Caller& caller, Place place) {
  return release_pages_of(only, [](const Area& /*any*/) { return true; }, most, caller, place);
}

Bytes Reclaimer::release_private_pages(Bytes most, const Caller& caller) {
  return release_pages_of(kMainPool, has_private_pages, most, caller, Place::device);
}

void Reclaimer::release_as_fences_pass(const Caller& caller) {
  if (order_.captures.any() || !could_gain_by_waiting(kMainPool)) return;
  release_private_pages(kUnlimited, caller);
  for (const Epoch epoch : order_.timeline.outstanding()) {
    order_.timeline.wait_for(epoch);
    release_private_pages(kUnlimited, caller);
  }
}

// The stale mappings of a clean page are clean too, because a page takes its old block's epoch
// along.
Bytes Reclaimer::release_pages_of(const PoolId& only, bool (*chosen_area)(const Area&), Bytes most,
                                  const Caller& caller, Place place) {
  const Transit::Ticket ticket(arena_.transit());
  PageSupply::Batch batch;
  ArenaLock lock = arena_.lock();
  Bytes released = 0;
  const Bytes unreserved = lock->is_paging() && place == Place::device
                               ? surplus(lock->reservable_bytes(), lock->budget().floor())
                               : kUnlimited;
  // The main pool comes last, so that it is the one to keep the reserved pages.
  const std::vector<Area*> areas = lock->spaces().giving_areas(Backing::paged, only);
  for (Area* area : std::views::reverse(areas)) {
    if (!chosen_area(*area)) continue;
    for (Block* block : area->free_blocks(pages_.driver.traits().granularity)) {
      if (block->epoch > order_.timeline.passed()) continue;
      std::deque<Range> chosen;
      for (Range rest = block->range(); most > released;) {
        const std::optional<Home> home = lock->table().last_home_in(rest, kUnlimited);
        if (!home || (home->place == place && released + home->range.size > unreserved)) break;
        rest.size = home->range.start - rest.start;
        if (home->place != place) continue;
        chosen.push_front(home->range);
        released += home->range.size;
      }
      std::vector<Range> stretches;
      for (const Range& page : chosen) append_joined(stretches, page);
      for (const Range& stretch : std::views::reverse(stretches)) {
        lock->log(Action::unmap, stretch, *area, {stream_of(*block), caller.origin});
        pages_.supply.retire(lock->remove_pages(*area, stretch), batch);
        area->punch(*block, stretch);
      }
    }
  }
  lock.unlock();
  pages_.supply.release(std::move(batch));
  return released;
}

void Reclaimer::release_addresses(const std::function<bool(const Area&)>& chosen) {
  struct Hole {
    std::shared_ptr<Space> space;
    Area* area = nullptr;
    Range range;
    Block* withdrawn = nullptr;  ///< Null for a whole range, which has left its heap.
    bool freed = false;
  };
  const Transit::Ticket ticket(arena_.transit());
  std::vector<Hole> holes;
  ArenaLock lock = arena_.lock();
  const Epoch passed = order_.timeline.passed();
  for (Area* area : lock->spaces().giving_areas(Backing::paged)) {
    if (!chosen(*area)) continue;
    area->merge_clean_holes(passed);
    for (Block* block : area->holes()) {
      if (block->epoch > passed) continue;
      Hole& hole = holes.emplace_back(Hole{area->space.shared_from_this(), area, block->range()});
      if (block->fills_its_range()) {
        area->remove_range(*block);
        lock->budget().remove_addresses(hole.range.size);
      } else {
        hole.withdrawn = &area->withdraw(*block, hole.range);
      }
    }
  }
  lock.unlock();
  for (Hole& hole : holes) {
    const ActivityLog::Timer timer(activity_);
    pages_.driver.attempt([&] {
      pages_.mapper.unmap(hole.range);
      if (hole.withdrawn != nullptr) return;
      pages_.driver.free_addresses(hole.range);
      activity_.count(&Activity::address_calls);
      hole.freed = true;
    });
  }
  lock.lock();
  for (const Hole& hole : holes) {
    if (hole.withdrawn != nullptr) {
      hole.area->restore(*hole.withdrawn);
    } else if (!hole.freed) {
      hole.area->add_hole(hole.range);
      lock->budget().add_addresses(hole.range.size);
    }
  }
}

void Reclaimer::release_segments(const Caller& caller, const PoolId& only) {
  // See Note [Tickets and foreign code].
  TP_CHECK(!arena_.transit().is_open_on_this_thread(), "segments were released under a ticket");
  if (order_.captures.any()) return;
  std::vector<Segment> idle;
  {
    const Transit::Ticket ticket(arena_.transit());
    idle = take_idle_segments(caller, only);
    for (Segment& segment : idle) {
      if (segment.space->source) continue;
      const ActivityLog::Timer timer(activity_);
      if (segments_.attempt([&] { segments_.free_segment(segment.range.start); })) {
        activity_.count(&Activity::segments_freed);
        segment.grant = {};
      } else {
        const ArenaLock lock = arena_.lock();
        segment.grant = {};
        lock->add_segment(*segment.area, segment.range, {Stream{}, caller.origin}, segment.serial);
      }
    }
  }
  for (const Segment& segment : idle) {
    if (!segment.space->source) continue;
    segment.space->source->free(segment.range.start);
    activity_.count(&Activity::segments_freed);
  }
}

std::vector<Reclaimer::Segment> Reclaimer::take_idle_segments(const Caller& caller,
                                                              const PoolId& only) {
  std::vector<Segment> taken;
  const ArenaLock lock = arena_.lock();
  for (Area* area : lock->spaces().giving_areas(Backing::plain, only)) {
    const bool is_reservable = !lock->is_paging() && area->space.is_main();
    for (Block* block : area->free_blocks()) {
      const Range range = block->range();
      if (!block->fills_its_range() || block->epoch > order_.timeline.passed() ||
          (is_reservable && lock->reservable_bytes() < lock->budget().floor() + range.size)) {
        continue;
      }
      taken.push_back({area->space.shared_from_this(), area, range,
                       lock->remove_segment(*block, caller.origin),
                       pages_.grants.leaving(range.size)});
    }
  }
  return taken;
}

void Reclaimer::drop_empty_pools() {
  std::vector<std::shared_ptr<Space>> empty;  // Their allocators are destroyed without the lock.
  const ArenaLock lock = arena_.lock();
  Spaces& spaces = lock->spaces();
  empty = spaces.take_empty_pools();
  auto& tallies = lock->ledger().stats().held_by_private_pool;
  if (tallies.size() <= spaces.size() + kMostPoolsRemembered) return;
  std::erase_if(tallies, [&](const auto& entry) { return spaces.find(entry.first) == nullptr; });
}

void Reclaimer::shrink_to_limit(const Caller& caller) {
  if (const ArenaLock lock = arena_.lock(); lock->ledger().held() <= lock->budget().limit()) return;
  drain_if_useful();
  release_idle(caller);
}

bool Reclaimer::release_everything() {
  PageCalls& driver = pages_.driver;
  ArenaLock lock = arena_.lock();
  bool idle = lock->ledger().held() == 0 && lock->budget().addresses() == 0;
  lock.unlock();
  driver.attempt([&] { idle = idle || order_.timeline.synchronize(); });
  if (!idle) return false;  // A leak is better than an unmap under running kernels.
  PageSupply::Batch batch;
  std::vector<std::pair<const Area*, Range>> ranges;
  lock.lock();
  for (const Space& space : lock->spaces().all()) {
    for (const Area* area : space.areas()) {
      for (const auto& [start, first] : area->ranges()) {
        const Block* last = first;
        while (last->after != nullptr) last = last->after;
        ranges.emplace_back(area, Range{start, last->end() - start});
        pages_.supply.retire(lock->remove_pages(*area, ranges.back().second), batch);
      }
    }
  }
  lock.unlock();
  for (const auto& [area, range] : ranges) {
    if (area->backing == Backing::paged) {
      pages_.mapper.free_addresses(range);
    } else if (const auto& source = area->space.source) {
      source->free(range.start);
    } else {
      driver.attempt([&, start = range.start] { segments_.free_segment(start); });
    }
  }
  pages_.supply.release(std::move(batch));
  return true;
}

}  // namespace torch_pool
