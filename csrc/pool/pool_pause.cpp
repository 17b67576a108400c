// Giving a space's pages back to the device while its blocks keep their addresses.
//
// The copies and the calls that map and release take about as long as each other, so they overlap.
// The lock stays held throughout: no other thread may see a space that is half there.

#include <ranges>

#include "pool/pool.h"

namespace torch_pool {
namespace {

std::string subject_of(Tag tag) { return tag != nullptr ? "region '" + *tag + "'" : "the pool"; }

/// The device pages of a space, by address.
std::map<Address, Stash::Page> device_pages_of(const Space& space, const PageTable& table) {
  std::map<Address, Stash::Page> pages;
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
std::vector<Range> contents_of(const Space& space, const std::map<Address, Stash::Page>& pages) {
  std::vector<Range> blocks;
  for (const Area* area : space.areas(Backing::paged)) {
    area->for_each_block([&](const Block& block) {
      if (block.state == BlockState::live || (space.is_pinned() && !block.is_hole())) {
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

}  // namespace

void Pool::require_running(const Space& space) {
  if (!space.is_paused()) return;
  throw PauseError("cannot allocate while " + subject_of(space.tag) +
                   " is paused; call torch_pool.resume() first");
}

Space& Pool::region(Tag tag) {
  Space*& known = regions_[tag];
  if (known == nullptr) {
    const PoolId id{kOwnPools, regions_.size()};
    known = (spaces_[id] = std::make_shared<Space>(id, Role::region)).get();
    known->tag = tag;
  }
  return *known;
}

/// The spaces of a region, or all of them, that are paused or running.
std::vector<Space*> Pool::spaces_of(Tag tag, bool paused) {
  if (tag != nullptr) std::ignore = region(tag);
  std::vector<Space*> found;
  for (const auto& [id, space] : spaces_) {
    if (space->is_paused() == paused && (tag == nullptr || space->tag == tag)) {
      found.push_back(space.get());
    }
  }
  if (!found.empty()) return found;
  throw PauseError(subject_of(tag) + (paused ? " is not paused" : " is paused already"));
}

/// Waits for the device, and returns with nothing queued that the pool has handed out.
void Pool::quiesce(Lock& lock, Stream asking, const std::string& verb) {
  gate_->set(routes_.assess());
  // The long wait is unlocked. The second covers what other threads queued meanwhile.
  if (!drain(lock, asking, Need::essential) ||
      !Timeline::synchronize(timeline_.accessors(), Need::essential)) {
    throw PauseError("cannot " + verb + " during a CUDA graph capture");
  }
  timeline_.end_drain(timeline_.begin_drain());
  collect_pending(Need::essential);
  if (!copy_stream_) copy_stream_ = driver_->create_stream();
}

PauseReport Pool::pause(Tag tag, Contents contents, const Caller& caller) {
  Lock lock(mutex_);
  if (!paging_) throw PauseError("pausing needs virtual memory management, which is off here");
  collect_shared(lock);
  quiesce(lock, caller.stream, "pause");
  const std::vector<Space*> spaces = spaces_of(tag, false);
  live_.for_each([&](Address /*start*/, const Block& block) {
    if (is_shared(block) && std::ranges::count(spaces, &area_of(block).space) > 0) {
      throw PauseError("cannot pause " + subject_of(tag) + ": a tensor of " +
                       format_size(block.size) +
                       " in it was sent to another process. Drop it on both sides first.");
    }
  });
  release_host_pages(caller);
  std::vector<std::map<Address, Stash::Page>> pages;
  std::vector<std::vector<Range>> wanted;
  for (const Space* space : spaces) {
    pages.push_back(device_pages_of(*space, pages_));
    wanted.push_back(contents == Contents::keep ? contents_of(*space, pages.back())
                                                : std::vector<Range>{});
  }
  std::vector<std::vector<Saved>> saved = stash_buffers_.assign(wanted);
  std::vector<std::deque<CopiedUpTo>> progress;
  progress.reserve(saved.size());
  try {
    for (const std::vector<Saved>& list : saved) progress.push_back(start_saving(list));
  } catch (const DriverError&) {
    insist([&] { wait_for(*driver_, copy_stream()); });
    throw;
  }

  PauseReport report;
  for (std::size_t at = 0; at < spaces.size(); ++at) {
    Space& space = *spaces[at];
    space.stash = std::make_unique<Stash>();
    space.stash->saved = std::move(saved[at]);
    give_up_pages(*space.stash, pages[at], progress[at]);
    report.released += space.stash->size;
    report.unmovable += space.plain.used;
    forget_idle_pages(space, caller);
  }
  // The pause has happened, so an error from here on would tell the caller a lie.
  if (tag == nullptr) attempt([&] { release_segments(lock, caller, kMainPool, Need::essential); });
  return report;
}

std::deque<Pool::CopiedUpTo> Pool::start_saving(const std::vector<Saved>& saved) {
  std::deque<CopiedUpTo> progress;
  for (auto part = saved.begin(); part != saved.end(); ++part) {
    driver_->copy(copy_stream(), part->copy, part->range);
    const auto next = std::next(part);
    if (next != saved.end() && next->buffer == part->buffer) continue;
    progress.push_back({next != saved.end() ? next->range.start : Address{kUnlimited},
                        std::make_shared<Event>(*driver_, driver_->record_event(copy_stream()))});
  }
  return progress;
}

/// Releases each page as soon as its bytes have been copied.
void Pool::give_up_pages(Stash& stash, const std::map<Address, Stash::Page>& pages,
                         std::deque<CopiedUpTo>& progress) {
  Address copied = progress.empty() ? Address{kUnlimited} : stash.saved.front().range.start;
  for (const auto& [start, page] : pages) {
    for (; copied < start + page.size; progress.pop_front()) {
      pages_.release_retired();
      insist([&] { progress.front().event->host_wait(); });
      copied = progress.front().address;
    }
    pages_.retire({start, page.size});
    stash.pages.emplace(start, page);
    stash.size += page.size;
    const Bytes lent = std::min(page.size, floor());
    stash.floor_lent += lent;
    floor_lent_ += lent;
    count_released(*page.area, page.size);
    stats_.paused_bytes.add(page.size);
    owed_ = surplus(owed_, page.size);
  }
  pages_.release_retired();
}

/// Pages that hold nothing need not come back, unless a graph or a reservation counts on them.
void Pool::forget_idle_pages(Space& space, const Caller& caller) {
  if (space.is_pinned()) return;
  Stash& stash = *space.stash;
  for (Area* area : space.areas(Backing::paged)) {
    area->join_free_neighbours(caller.stream, [](const Block& /*idle*/) { return true; });
    for (Block* block : area->free_blocks(traits_.granularity)) {
      std::vector<Range> forgotten;
      for (auto page = stash.pages.lower_bound(block->address);
           page != stash.pages.end() && page->first + page->second.size <= block->end() &&
           stash.size >= stash.floor_lent + page->second.size;
           page = stash.pages.erase(page)) {
        append_joined(forgotten, {page->first, page->second.size});
        stash.size -= page->second.size;
      }
      for (const Range& range : std::views::reverse(forgotten)) {
        log(Action::unmap, range, *area, caller);
        area->punch(*block, range);
        area->footprint.held -= range.size;
        stats_.paused_bytes.remove(range.size);
      }
    }
  }
}

Bytes Pool::resume(Tag tag, const Caller& caller) {
  Lock lock(mutex_);
  quiesce(lock, caller.stream, "resume");
  const std::vector<Space*> spaces = spaces_of(tag, true);
  Bytes needed = 0;
  for (Space* space : spaces) {
    forget_idle_pages(*space, caller);
    needed += space->stash->size;
  }
  if (needed > room()) release_idle_pages(caller, kMainPool);
  if (needed > room() || !bring_back(spaces)) {
    Shortage shortage = shortage_of(needed);
    shortage.purpose = Purpose::resume;
    add_details(shortage);
    throw OutOfMemory(shortage);
  }
  for (Space* space : spaces) {
    const std::unique_ptr<Stash> stash = std::move(space->stash);
    for (const auto& [start, page] : stash->pages) count_gained(*page.area, page.size);
    stats_.paused_bytes.remove(stash->size);
    floor_lent_ -= stash->floor_lent;
  }
  credit_ = 0;
  return needed;
}

/// Puts pages and contents under all of the spaces or, if it returns false or throws, under none.
bool Pool::bring_back(const std::vector<Space*>& spaces) {
  const auto undo = [&] {
    insist([&] { wait_for(*driver_, copy_stream()); });
    for (const Space* space : spaces) {
      for (const auto& [start, page] : space->stash->pages) pages_.retire({start, page.size});
    }
    pages_.release_retired();
  };
  try {
    if (std::ranges::all_of(spaces, [&](Space* space) { return refill(*space->stash); })) {
      wait_for(*driver_, copy_stream());
      return true;
    }
  } catch (const DriverError&) {
    undo();
    throw;
  }
  undo();
  return false;
}

bool Pool::refill(const Stash& stash) {
  for (auto page = stash.pages.begin(); page != stash.pages.end();) {
    std::vector<Placement> batch;
    for (Bytes size = 0; page != stash.pages.end() && size < StashBuffers::kBufferSize; ++page) {
      batch.push_back({{page->first, page->second.size}, std::nullopt});
      size += page->second.size;
    }
    if (!pages_.place(batch)) return false;
    for (const Range& range : stretches_of(batch)) stash.copy_back(*driver_, copy_stream(), range);
  }
  return true;
}

void Pool::require_present(Address address) {
  const Lock lock(mutex_);
  const Block* block = stats_.paused_bytes.current > 0 ? live_block_around(address) : nullptr;
  if (block != nullptr && area_of(*block).is_absent()) {
    throw PauseError("this memory is paused; call torch_pool.resume() first");
  }
}

void Pool::release_stash_buffers() {
  const Lock lock(mutex_);
  if (gate_->allows(Need::essential)) stash_buffers_.release_unused();
}

}  // namespace torch_pool
