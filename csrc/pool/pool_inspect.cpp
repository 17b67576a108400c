// Statistics, snapshots, the history and the invariants.

#include "pool/pool.h"

namespace torch_pool {

Stats Pool::stats() {
  const Lock lock(mutex_);
  sample_splits();
  return stats_;
}

Stats Pool::survey() {
  const Lock lock(mutex_);
  gate_->set(routes_.assess());
  attempt([&] { collect_pending(Need::optional); });
  sample_splits();
  sample_stranded();
  sample_spilled();
  stats_.stash_bytes = stash_buffers_.size();
  return stats_;
}

Account Pool::account() {
  const Lock lock(mutex_);
  return take_account();
}

Account Pool::take_account() {
  Account account{traits_.ordinal, traits_.capacity};
  attempt([&] { account.device_free = driver_->free_memory(); });
  account.limit = limit_;
  account.reserved = floor_;
  account.headroom = headroom_;
  account.held = stats_.held_bytes.all.current;
  account.live = stats_.live_bytes.all.current;
  account.pending = stats_.pending_bytes.current;
  account.on_host = stats_.host_page_bytes.current;
  account.paused = stats_.paused_bytes.current;
  for (const auto& [id, space] : spaces_) {
    if (!space->can_give()) account.private_free += space->free_bytes();
  }
  return account;
}

Shortage Pool::shortage_of(Bytes requested) {
  Shortage shortage{take_account(), requested};
  shortage.lacks_addresses = requested <= traits_.capacity && addresses_left() < 2 * requested;
  shortage.capturing = !gate_->allows(Need::essential);
  return shortage;
}

/// What costs too much to find out unless an error will show it.
void Pool::add_details(Shortage& shortage) {
  attempt([&] { shortage.in_process = driver_->process_memory(); });
  for (const Area* area : unpinned_areas(std::nullopt)) shortage.idle += idle_bytes(*area);
  live_.for_each([&](Address /*start*/, const Block& block) {
    Bytes size = block.size;
    for (Bytes& larger : shortage.largest) {
      if (size > larger) std::swap(size, larger);
    }
  });
}

std::pair<Bytes, Bytes> Pool::take_recent_peak() {
  const Lock lock(mutex_);
  const Bytes live = stats_.live_bytes.all.current;
  return {std::exchange(recent_peak_, live), live};
}

void Pool::watch(std::function<Band(Bytes)> watcher) {
  const Lock lock(mutex_);
  watcher_ = std::move(watcher);
  band_ = watcher_ ? watcher_(stats_.active_bytes.all.current) : Band{};
}

void Pool::reset_peaks() {
  const Lock lock(mutex_);
  stats_.reset_peaks();
}

void Pool::reset_totals() {
  const Lock lock(mutex_);
  stats_.reset_totals();
}

Bytes Pool::backed_bytes() const {
  return stats_.held_bytes.all.current + stats_.host_page_bytes.current +
         stats_.paused_bytes.current;
}

/// The free bytes that make up whole pages or whole segments.
Bytes Pool::idle_bytes(const Area& area) const {
  Bytes total = 0;
  for (const Block* block : area.free_blocks(2 * kMiB)) {
    if (area.backing == Backing::paged) {
      total += pages_.whole_pages_in(block->range()).size;
    } else if (block->fills_its_range()) {
      total += block->size;
    }
  }
  return total;
}

void Pool::sample_stranded() {
  Bytes stranded = 0;
  for (const auto& [id, space] : spaces_) {
    if (space->is_paused()) continue;
    stranded += space->free_bytes();
    for (const Area* area : space->areas()) stranded -= idle_bytes(*area);
  }
  stats_.stranded_bytes.set(stranded);
}

void Pool::sample_splits() {
  std::array<Bytes, 2> blocks{};
  std::array<Bytes, 2> bytes{};
  for (const auto& [id, space] : spaces_) {
    if (space->plain.held == 0) continue;
    for (const Area* area : space->areas(Backing::plain)) {
      for (const Block* block : area->free_blocks()) {
        if (block->fills_its_range()) continue;
        ++blocks.at(static_cast<std::size_t>(area->size_class));
        bytes.at(static_cast<std::size_t>(area->size_class)) += block->size;
      }
    }
  }
  stats_.split_blocks.set(blocks[0], blocks[1]);
  stats_.split_bytes.set(bytes[0], bytes[1]);
}

Bytes Pool::largest_request(Stream stream) {
  const Lock lock(mutex_);
  const Reach reach{stream, timeline_.passed(), timeline_.passed()};
  Bytes largest = 0;
  Bytes with_moves =
      round_down(std::min(room_under_limit(), surplus(driver_->free_memory(), headroom_)),
                 traits_.granularity);
  for (const Area* area : main_->areas(paging_ ? Backing::paged : Backing::plain)) {
    if (area->is_absent()) continue;
    for (const Block* block : area->free_blocks(kLargestSmallRequest + 1)) {
      if (!reach.can_take(*block)) continue;
      if (area->size_class == SizeClass::large) largest = std::max(largest, block->size);
      if (paging_) with_moves += pages_.whole_pages_in(block->range()).size;
    }
  }
  return std::max(largest, with_moves);
}

std::optional<Range> Pool::segment_around(Address address) {
  const Lock lock(mutex_);
  const Block* block = live_block_around(address);
  return block != nullptr ? std::optional(backed_stretch_around(*block)) : std::nullopt;
}

std::shared_ptr<void> Pool::stack_at(Address address) {
  const Lock lock(mutex_);
  const Block* block = live_block_around(address);
  return block != nullptr ? stack_of(*block) : nullptr;
}

void Pool::configure_history(const HistoryOptions& options, bool clear) {
  const Lock lock(mutex_);
  history_.configure(options);
  if (clear) history_.clear();
}

void Pool::attach_tracker(History::Tracker tracker) {
  const Lock lock(mutex_);
  history_.attach(std::move(tracker));
}

std::shared_ptr<Journal> Pool::exchange_journal(std::shared_ptr<Journal> journal) {
  const Lock lock(mutex_);
  if (journal) {
    live_.for_each([&](Address start, const Block& block) {
      journal->allocated(start, block.requested, stream_of(block));
    });
  }
  return std::exchange(journal_, std::move(journal));
}

void Pool::mark_step() {
  const Lock lock(mutex_);
  if (journal_) journal_->step_ended();
}

bool Pool::annotate(Address address, const Origin& origin) {
  const Lock lock(mutex_);
  const Block* block = live_.find(address);
  if (block != nullptr) log(Action::annotate, *block, &origin);
  return block != nullptr;
}

Snapshot Pool::snapshot(const PoolId& only, bool with_history) {
  const Lock lock(mutex_);
  Snapshot snapshot;
  for (const auto& [id, space] : spaces_) {
    if (only == kMainPool || only == id) append_segments(*space, snapshot.segments);
  }
  std::ranges::sort(snapshot.segments, {}, [](const SegmentView& s) { return s.range.start; });
  if (with_history && history_.is_active()) {
    snapshot.history = history_.records();
    history_.add({Action::snapshot, {Address{}, stats_.active_bytes.all.current}, Stream{}, only});
  }
  return snapshot;
}

void Pool::check_invariants() {
  const Lock lock(mutex_);
  std::map<BlockState, Bytes> bytes;
  std::size_t live_blocks = 0;
  Bytes requested = 0;
  Bytes addresses = 0;
  for (const auto& [id, space] : spaces_) {
    std::map<const Footprint*, Footprint> recount;
    for (const Area* area : space->areas()) {
      area->check_invariants();
      Footprint& footprint = recount[&area->footprint];
      area->for_each_block([&](const Block& block) {
        const bool is_live = block.state == BlockState::live;
        const bool is_used = is_live || block.state == BlockState::pending;
        TP_CHECK((live_.find(block.address) == &block) == is_live, "the address table is wrong");
        TP_CHECK(is_used || !block.attachment, "an unused block has notes");
        bytes[block.state] += block.size;
        live_blocks += is_live ? 1 : 0;
        requested += is_used ? block.requested : 0;
        footprint.used += is_used ? block.size : 0;
        footprint.held += block.is_hole() ? 0 : block.size;
        addresses += area->backing == Backing::paged ? block.size : 0;
      });
    }
    for (const auto& [kept, counted] : recount) {
      TP_CHECK(kept->used == counted.used && kept->held == counted.held, "a footprint drifted");
    }
  }
  check_pages();
  const Bytes live = bytes[BlockState::live];
  const Bytes pending = bytes[BlockState::pending];
  TP_CHECK(live_blocks == live_.size() && live_blocks == stats_.live_blocks.all.current,
           "live blocks drifted");
  TP_CHECK(live == stats_.live_bytes.all.current, "live bytes drifted");
  TP_CHECK(pending == stats_.pending_bytes.current && pending == pending_.recount(),
           "pending bytes drifted");
  TP_CHECK(live + pending == stats_.active_bytes.all.current, "active bytes drifted");
  TP_CHECK(requested == stats_.requested_bytes.all.current, "requested bytes drifted");
  TP_CHECK(live + pending + bytes[BlockState::free] == backed_bytes(), "held bytes drifted");
  TP_CHECK(paging_broken_ || reservable_bytes() >= floor(), "reserved pages were released");
  TP_CHECK(addresses == addresses_reserved_, "reserved addresses drifted");
}

void Pool::check_pages() const {
  std::vector<Range> present;
  Bytes paused = 0;
  Bytes lent = 0;
  const Stash running;
  for (const auto& [id, space] : spaces_) {
    const Stash& stash = space->is_paused() ? *space->stash : running;
    lent += stash.floor_lent;
    for (const Area* area : space->areas(Backing::paged)) {
      for (Range rest : area->backed_stretches()) {
        for (auto page = stash.pages.lower_bound(rest.start);
             page != stash.pages.end() && page->first < rest.end(); ++page) {
          if (page->first > rest.start) present.push_back({rest.start, page->first - rest.start});
          const Address end = page->first + page->second.size;
          rest = {end, rest.end() - end};
          paused += page->second.size;
        }
        if (rest.size > 0) present.push_back(rest);
      }
    }
  }
  pages_.check_invariants(present, stats_.host_page_bytes.current);
  TP_CHECK(paused == stats_.paused_bytes.current, "paused bytes drifted");
  TP_CHECK(lent == floor_lent_ && lent <= floor_, "lent reservations drifted");
}

}  // namespace torch_pool
