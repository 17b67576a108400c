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
  Stream stream{};
  std::int32_t serial = 0;
  Grant grant;
};

bool Reclaimer::collect_pending() {
  if (order_.pending.empty()) return false;
  order_.pending.poll();
  const Arena::Lock lock = arena_.lock();
  const std::vector<Block*> finished = order_.pending.take_finished();
  for (Block* block : finished) arena_.finish_pending(*block);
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
  const Arena::Lock lock = arena_.lock();
  const std::vector<Area*> areas = arena_.spaces().giving_areas(std::nullopt, only);
  if (areas.empty() && only != kMainPool) return false;
  // Free neighbours that belong to different streams may make up a whole page between them.
  const auto beside_free = [](const Block* block) {
    return block->after != nullptr && block->after->is_free();
  };
  return !order_.pending.empty() || std::ranges::any_of(areas, [&](const Area* area) {
    return idle_bytes(*area, pages_.table) > 0 ||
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
  if (only == kMainPool) {
    const Arena::Lock lock = arena_.lock();
    arena_.loans().forget_idle();
  }
  release_addresses([&](const Area& area) { return only == kMainPool || area.space.id == only; });
  pages_.supply.wait_for_holders();
}

void Reclaimer::release_idle_host_pages(const Caller& caller) {
  if (const Arena::Lock lock = arena_.lock(); arena_.ledger().on_host() == 0) return;
  join_clean_neighbours(caller.stream, kSpillPool);
  release_pages(kSpillPool, kUnlimited, caller, Place::host);
}

void Reclaimer::join_clean_neighbours(Stream stream, const PoolId& only) {
  const Stream owner = order_.lasting_or_default(stream);
  const Arena::Lock lock = arena_.lock();
  const Epoch passed = order_.timeline.passed();
  for (Area* area : arena_.spaces().giving_areas(std::nullopt, only)) {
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
  Arena::Lock lock = arena_.lock();
  Bytes released = 0;
  const Bytes unreserved = arena_.is_paging() && place == Place::device
                               ? surplus(arena_.reservable_bytes(), pages_.budget.floor())
                               : kUnlimited;
  // The main pool comes last, so that it is the one to keep the reserved pages.
  const std::vector<Area*> areas = arena_.spaces().giving_areas(Backing::paged, only);
  for (Area* area : std::views::reverse(areas)) {
    if (!chosen_area(*area)) continue;
    for (Block* block : area->free_blocks(pages_.driver.traits().granularity)) {
      if (block->epoch > order_.timeline.passed()) continue;
      std::deque<Range> chosen;
      for (Range rest = block->range(); most > released;) {
        const std::optional<Home> home = pages_.table.last_home_in(rest, kUnlimited);
        if (!home || (home->place == place && released + home->range.size > unreserved)) break;
        rest.size = home->range.start - rest.start;
        if (home->place != place) continue;
        chosen.push_front(home->range);
        released += home->range.size;
      }
      std::vector<Range> stretches;
      for (const Range& page : chosen) append_joined(stretches, page);
      for (const Range& stretch : std::views::reverse(stretches)) {
        arena_.log(Action::unmap, stretch, *area, {stream_of(*block), caller.origin});
        pages_.supply.retire(pages_.table.take(stretch), batch);
        area->punch(*block, stretch);
        arena_.remove_held(*area, stretch.size, place);
        if (place == Place::device) pages_.budget.note_release(stretch.size);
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
  Arena::Lock lock = arena_.lock();
  const Epoch passed = order_.timeline.passed();
  for (Area* area : arena_.spaces().giving_areas(Backing::paged)) {
    if (!chosen(*area)) continue;
    area->settle_holes(passed);
    for (Block* block : area->holes()) {
      if (block->epoch > passed) continue;
      Hole& hole = holes.emplace_back(Hole{area->space.shared_from_this(), area, block->range()});
      if (block->fills_its_range()) {
        area->remove_range(*block);
        pages_.budget.remove_addresses(hole.range.size);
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
      pages_.budget.add_addresses(hole.range.size);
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
        put_back(segment, caller);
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
  const Arena::Lock lock = arena_.lock();
  for (Area* area : arena_.spaces().giving_areas(Backing::plain, only)) {
    const bool is_reservable = !arena_.is_paging() && area->space.is_main();
    for (Block* block : area->free_blocks()) {
      const Range range = block->range();
      if (!block->fills_its_range() || block->epoch > order_.timeline.passed() ||
          (is_reservable && arena_.reservable_bytes() < pages_.budget.floor() + range.size)) {
        continue;
      }
      taken.push_back({area->space.shared_from_this(), area, range, stream_of(*block),
                       area->segment_serials.extract(range.start).mapped(),
                       pages_.budget.leaving(range.size)});
      // NCCL must hear of this while the segment is still there.
      arena_.log(Action::segment_free, range, *area, {stream_of(*block), caller.origin});
      arena_.ledger().stats().segments.remove(area->size_class, 1);
      arena_.remove_held(*area, range.size);
      pages_.budget.note_release(range.size);
      area->remove_range(*block);
    }
  }
  return taken;
}

void Reclaimer::put_back(Segment& segment, const Caller& caller) {
  const Arena::Lock lock = arena_.lock();
  Area& area = *segment.area;
  segment.grant = {};
  area.segment_serials[segment.range.start] = segment.serial;
  arena_.ledger().stats().segments.add(area.size_class, 1);
  arena_.add_held(area, segment.range.size);
  arena_.log(Action::segment_allocate, segment.range, area, {segment.stream, caller.origin});
  area.add_segment(segment.range, Stream{});
}

void Reclaimer::drop_empty_pools() {
  std::vector<std::shared_ptr<Space>> empty;  // Their allocators are destroyed without the lock.
  const Arena::Lock lock = arena_.lock();
  Spaces& spaces = arena_.spaces();
  empty = spaces.take_empty_pools();
  auto& tallies = arena_.ledger().stats().held_by_private_pool;
  if (tallies.size() <= spaces.size() + kMostPoolsRemembered) return;
  std::erase_if(tallies, [&](const auto& entry) { return spaces.find(entry.first) == nullptr; });
}

void Reclaimer::shrink_to_limit(const Caller& caller) {
  if (const Arena::Lock lock = arena_.lock(); arena_.ledger().held() <= pages_.budget.limit())
    return;
  drain_if_useful();
  release_idle(caller);
}

bool Reclaimer::release_everything() {
  PageCalls& driver = pages_.driver;
  bool idle = arena_.ledger().held() == 0 && pages_.budget.addresses() == 0;
  driver.attempt([&] { idle = idle || order_.timeline.synchronize(); });
  if (!idle) return false;  // A leak is better than an unmap under running kernels.
  PageSupply::Batch batch;
  for (const Space& space : arena_.spaces().all()) {
    for (const Area* area : space.areas()) {
      for (const auto& [start, first] : area->ranges()) {
        const Block* last = first;
        while (last->after != nullptr) last = last->after;
        const Range range{start, last->end() - start};
        driver.attempt([&] {
          if (area->backing == Backing::plain) {
            space.source ? space.source->free(range.start) : segments_.free_segment(range.start);
            return;
          }
          pages_.supply.retire(pages_.table.take(range), batch);
          pages_.mapper.unmap(range);
          driver.free_addresses(range);
        });
      }
    }
  }
  pages_.supply.release(std::move(batch));
  return true;
}

}  // namespace torch_pool
