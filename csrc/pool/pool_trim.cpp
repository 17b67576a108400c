// Giving pages, segments and addresses back to the device.

#include <ranges>

#include "pool/pool.h"

namespace torch_pool {
namespace {

/// The statistics of private pools outlive them, but a job may capture graphs without end.
constexpr std::size_t kMostPoolsRemembered = 1024;

}  // namespace

Pool::~Pool() {
  bool idle = stats_.held_bytes.all.current == 0 && addresses_reserved_ == 0;
  attempt([&] { idle = idle || Timeline::synchronize(timeline_.accessors(), Need::essential); });
  if (!idle) return;  // A leak is better than an unmap under running kernels.
  for (const auto& [id, space] : spaces_) {
    for (const Area* area : space->areas()) {
      for (const auto& [start, first] : area->ranges()) {
        const Block* last = first;
        while (last->after != nullptr) last = last->after;
        const Range range{start, last->end() - start};
        attempt([&] {
          if (area->backing == Backing::plain) {
            space->source ? space->source->free(range.start) : driver_->free_segment(range.start);
            return;
          }
          pages_.retire(range);
          pages_.unmap_stale(range);
          driver_->free_addresses(range);
        });
      }
    }
  }
  pages_.release_retired();
  if (copy_stream_) attempt([&] { driver_->destroy_stream(copy_stream()); });
}

void Pool::trim(const Caller& caller, const PoolId& only) {
  std::vector<std::shared_ptr<Space>> empty;  // Their allocators are destroyed without the lock.
  Lock lock(mutex_);
  // As in PyTorch's allocator, a released pool's memory goes back even inside another pool's scope.
  const bool has_released = std::ranges::any_of(unpinned_areas(std::nullopt, only), [](Area* area) {
    return !area->space.is_eager() && area->footprint.held > area->footprint.used;
  });
  const Need need = has_released ? Need::essential : Need::optional;
  gate_->set(routes_.assess());
  if (has_memory_to_reclaim(only)) drain(lock, caller.stream, need);
  if (only == kMainPool) release_host_pages(caller);
  release_idle(lock, caller, only, need);
  empty = take_empty_pools();
  if (only != kMainPool) return;
  ++stats_.activity.trims;
  main_->paged.peak_used = main_->paged.used;
  slack_ = {};
}

bool Pool::synchronize() {
  Lock lock(mutex_);
  gate_->set(routes_.assess());
  const std::vector<Accessor> accessors = timeline_.accessors();
  lock.unlock();
  return Timeline::synchronize(accessors, Need::essential);
}

/// The areas whose idle memory may move or be released: of every such space, or of `only`.
std::vector<Area*> Pool::unpinned_areas(std::optional<Backing> backing, const PoolId& only) const {
  std::vector<Area*> found;
  for (const auto& [id, space] : spaces_) {
    if (space->is_pinned() || (only != kMainPool && only != id)) continue;
    for (Area* area : space->areas(backing)) {
      if (!area->is_absent()) found.push_back(area);
    }
  }
  return found;
}

/// Whether waiting for the device could gain anything.
bool Pool::has_memory_to_reclaim(const PoolId& only) const {
  const auto beside_free = [](const Block* block) {
    return block->after != nullptr && block->after->is_free();
  };
  const auto in_scope = [&](const Area* area) {
    return idle_bytes(*area) > 0 || std::ranges::any_of(area->free_blocks(), beside_free);
  };
  const std::vector<Area*> areas = unpinned_areas(std::nullopt, only);
  return !areas.empty() ? !pending_.empty() || std::ranges::any_of(areas, in_scope)
                        : only == kMainPool && !pending_.empty();
}

/// Waits on the host until all that was freed so far is clean. False if a capture forbids that.
bool Pool::drain(Lock& lock, Stream asking, Need need) {
  if (!gate_->allows(need) || driver_->is_capturing(asking)) return false;
  collect_pending(need);
  const std::vector<std::shared_ptr<Event>> events = pending_.events();
  const std::vector<Accessor> accessors = timeline_.accessors();
  const Epoch epoch = timeline_.begin_drain();
  {
    const Unlocked unlocked(lock);
    if (!Timeline::synchronize(accessors, need)) return false;
    for (const auto& event : events) event->host_wait();
  }
  ++stats_.activity.host_waits;
  timeline_.end_drain(epoch);
  collect_pending(need);
  return true;
}

/// Releases the device memory that is both idle and clean.
void Pool::release_idle(Lock& lock, const Caller& caller, const PoolId& only, Need need) {
  release_idle_pages(caller, only);
  release_segments(lock, caller, only, need);
}

void Pool::release_idle_pages(const Caller& caller, const PoolId& only) {
  join_clean_neighbours(caller.stream, only);
  release_pages(only, kUnlimited, caller);
  for (Area* area : unpinned_areas(Backing::paged, only)) release_addresses(*area);
}

void Pool::join_clean_neighbours(Stream stream, const PoolId& only) {
  const Epoch passed = timeline_.passed();
  for (Area* area : unpinned_areas(std::nullopt, only)) {
    area->join_free_neighbours(stream, [&](const Block& block) { return block.epoch <= passed; });
  }
}

/// Releases about `most` bytes of clean idle pages, but none that a reservation needs. Their stale
/// mappings are clean too, because a page takes its old block's epoch along.
void Pool::release_pages(const PoolId& only, Bytes most, const Caller& caller, Place place) {
  const bool counts = paging_ && place == Place::device;
  Bytes unreserved = counts ? surplus(reservable_bytes(), floor()) : kUnlimited;
  // The main pool comes last, so that it is the one to keep the reserved pages.
  const std::vector<Area*> areas = unpinned_areas(Backing::paged, only);
  for (Area* area : std::views::reverse(areas)) {
    for (Block* block : area->free_blocks(traits_.granularity)) {
      if (block->epoch > timeline_.passed()) continue;
      const std::vector<Home> homes = pages_.homes_in(block->range());
      std::deque<Range> chosen;
      for (const Home& home : std::views::reverse(homes)) {
        if (home.place != place) continue;
        if (most == 0 || home.range.size > unreserved) break;
        chosen.push_front(home.range);
        unreserved -= home.range.size;
        most = surplus(most, home.range.size);
      }
      std::vector<Range> stretches;
      for (const Range& page : chosen) append_joined(stretches, page);
      for (const Range& pages : std::views::reverse(stretches)) {
        log(Action::unmap, pages, *area, {stream_of(*block), caller.origin});
        pages_.retire(pages);
        area->punch(*block, pages);
        remove_held(*area, pages.size, place);
        if (place == Place::device) owed_ = surplus(owed_, pages.size);
      }
    }
  }
  pages_.release_retired();
}

/// Removes the stale mappings that are idle, and gives back the ranges that hold nothing.
void Pool::release_addresses(Area& area) {
  area.settle_holes(timeline_.passed());
  for (Block* hole : area.holes()) {
    if (hole->epoch > timeline_.passed()) continue;
    attempt([&] {
      pages_.unmap_stale(hole->range());
      if (!hole->fills_its_range()) return;
      driver_->free_addresses(hole->range());
      ++stats_.activity.address_calls;
      addresses_reserved_ -= hole->size;
      area.remove_range(*hole);
    });
  }
}

void Pool::release_segments(Lock& lock, const Caller& caller, const PoolId& only, Need need) {
  // Freeing a segment synchronises the device, even if the segment is clean.
  const std::vector<Area*> areas = unpinned_areas(Backing::plain, only);
  const auto has_idle = [&](const Area* area) { return idle_bytes(*area) > 0; };
  if (!gate_->allows(need) || std::ranges::none_of(areas, has_idle) ||
      driver_->is_capturing(caller.stream)) {
    return;
  }
  std::vector<std::pair<std::shared_ptr<SegmentSource>, Address>> foreign;
  for (Area* area : areas) {
    for (Block* block : area->free_blocks()) {
      if (!block->fills_its_range() || block->epoch > timeline_.passed()) continue;
      const Range segment = block->range();
      if (!paging_ && area->space.is_main() && reservable_bytes() < floor() + segment.size)
        continue;
      log(Action::segment_free, segment, *area, {stream_of(*block), caller.origin});
      if (area->space.source) {
        foreign.emplace_back(area->space.source, segment.start);
      } else if (!attempt([&] { driver_->free_segment(segment.start); })) {
        log(Action::segment_allocate, segment, *area, {stream_of(*block), caller.origin});
        continue;
      }
      ++stats_.activity.segments_freed;
      stats_.segments.remove(area->size_class, 1);
      remove_held(*area, segment.size);
      area->segment_serials.erase(segment.start);
      area->remove_range(*block);
    }
  }
  if (foreign.empty()) return;
  const Unlocked unlocked(lock);
  for (const auto& [source, start] : foreign) source->free(start);
  foreign.clear();
}

std::vector<std::shared_ptr<Space>> Pool::take_empty_pools() {
  std::vector<std::shared_ptr<Space>> taken;
  std::erase_if(spaces_, [&](const auto& entry) {
    const std::shared_ptr<Space>& space = entry.second;
    // A route, or a miss that has dropped the lock, may still refer to the space.
    if (space->is_eager() || !space->can_give() || space.use_count() > 1) return false;
    if (!std::ranges::all_of(space->areas(), [](Area* area) { return area->ranges().empty(); })) {
      return false;
    }
    taken.push_back(space);
    return true;
  });
  if (stats_.held_by_private_pool.size() > spaces_.size() + kMostPoolsRemembered) {
    std::erase_if(stats_.held_by_private_pool,
                  [&](const auto& entry) { return !spaces_.contains(entry.first); });
  }
  return taken;
}

}  // namespace torch_pool
