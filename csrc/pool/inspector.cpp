#include "pool/inspector.h"

namespace torch_pool {
namespace {

/// The free bytes of an area that are whole, aligned pieces of `granularity`.
Bytes whole_granules(const Area& area, Bytes granularity) {
  Bytes total = 0;
  for (const Block* block : area.free_blocks(granularity)) {
    total += surplus(round_down(raw(block->range().end()), granularity),
                     round_up(raw(block->address), granularity));
  }
  return total;
}

void sample_splits(const ArenaLock& lock) {
  std::array<Bytes, 2> blocks{};
  std::array<Bytes, 2> bytes{};
  for (const Space& space : lock->spaces().all()) {
    if (space.plain.held == 0) continue;
    for (const Area* area : space.areas(Backing::plain)) {
      for (const Block* block : area->free_blocks()) {
        if (block->fills_its_range()) continue;
        ++blocks.at(static_cast<std::size_t>(area->size_class));
        bytes.at(static_cast<std::size_t>(area->size_class)) += block->size;
      }
    }
  }
  lock->ledger().stats().split_blocks.set(blocks[0], blocks[1]);
  lock->ledger().stats().split_bytes.set(bytes[0], bytes[1]);
}

}  // namespace

Stats Inspector::stats() {
  const ArenaLock lock = arena_.lock();
  sample_splits(lock);
  Stats stats = lock->ledger().stats();
  stats.demoted_bytes = lock->demoted().bytes();
  stats.cached_host_bytes = pause_.host_bytes() + pages_.grants.cached_on_host;
  stats.inherited_bytes = lock->budget().inherited();
  stats.activity = pages_.activity.read();
  stats.ignored_driver_errors = pages_.driver.ignored_errors();
  return stats;
}

void Inspector::sample() {
  const ArenaLock lock = arena_.lock();
  sample_stranded(lock);
  sample_spilled(lock);
}

// The stranded bytes matter most at the peak, and cost too much to follow all the time. The more
// blocks there are to go over, the more misses pass between two samples.
void Inspector::note_miss() {
  constexpr std::uint64_t kBlocksPerMiss = 64;
  const ArenaLock lock = arena_.lock();
  const Stats& stats = lock->ledger().stats();
  if (stats.held_bytes.all.current < stats.held_bytes.all.peak ||
      ++misses_unsampled_(lock) < stats.live_blocks.of(SizeClass::large).current / kBlocksPerMiss) {
    return;
  }
  misses_unsampled_(lock) = 0;
  sample_stranded(lock);
}

void Inspector::sample_stranded(const ArenaLock& lock) {
  if (!arena_.transit().is_idle()) return;  // Pages in transit would count.
  Bytes stranded = 0;
  for (const Space& space : lock->spaces().all()) {
    if (!space.is_present()) continue;
    stranded += space.free_bytes();
    for (const Area* area : space.areas()) stranded -= idle_bytes(*area, lock->table());
  }
  lock->ledger().stats().stranded_bytes.set(surplus(stranded, lock->demoted().unused_bytes()));
}

Account Inspector::account() {
  Account account{pages_.driver.traits().ordinal, pages_.driver.traits().capacity};
  pages_.driver.attempt([&] { account.device_free = pages_.driver.free_memory(); });
  const ArenaLock lock = arena_.lock();
  const Ledger& ledger = lock->ledger();
  account.budget = lock->budget().total();
  account.limit = lock->budget().limit();
  account.inherited = lock->budget().inherited();
  account.reserved = lock->budget().reserved();
  account.headroom = lock->budget().headroom();
  account.held = ledger.held();
  account.live = ledger.live();
  account.pending = ledger.stats().pending_bytes.current;
  account.on_host = ledger.on_host();
  account.paused = ledger.stats().paused_bytes.current;
  for (const Space& space : lock->spaces().all()) {
    if (!space.can_give()) account.private_free += space.free_bytes();
  }
  return account;
}

Totals Inspector::totals() {
  const ArenaLock lock = arena_.lock();
  const Ledger& ledger = lock->ledger();
  const Stats& stats = ledger.stats();
  Bytes idle =
      surplus(ledger.backed(), stats.active_bytes.all.current + lock->demoted().unused_bytes());
  for (const Space& space : lock->spaces().all()) {
    if (!space.can_give()) idle = surplus(idle, space.free_bytes());
  }
  return {.held = ledger.held(),
          .live = ledger.live(),
          .idle = std::min(idle, ledger.held()),
          .reserved = lock->budget().floor(),
          .limit = lock->budget().limit(),
          .headroom = lock->budget().headroom(),
          .on_host = ledger.on_host() + std::min(stats.paused_bytes.current, pause_.host_bytes()),
          .demoted = lock->demoted().bytes(),
          .allocations = stats.live_blocks.all.ever_added,
          .is_capturing = order_.captures.any()};
}

Shortage Inspector::shortage(Bytes requested, Purpose purpose) {
  Shortage shortage{account(), requested, purpose};
  const ArenaLock lock = arena_.lock();
  shortage.lacks_addresses =
      requested <= shortage.capacity && lock->budget().addresses_left() < 2 * requested;
  shortage.capturing = order_.captures.any();
  return shortage;
}

void Inspector::add_details(Shortage& shortage) {
  pages_.driver.attempt([&] { shortage.in_process = pages_.driver.process_memory(); });
  const ArenaLock lock = arena_.lock();
  for (const Area* area : lock->spaces().giving_areas(std::nullopt)) {
    const Bytes idle = idle_bytes(*area, lock->table());
    shortage.idle += idle;
    shortage.idle_in_smallest_pages +=
        area->backing == Backing::paged ? whole_granules(*area, pages_.driver.traits().granularity)
                                        : idle;
  }
  lock->live().for_each([&](Address /*start*/, const Block& block) {
    Bytes size = block.size;
    for (Bytes& larger : shortage.largest) {
      if (size > larger) std::swap(size, larger);
    }
  });
}

Bytes Inspector::largest_request(Stream stream) {
  const Bytes device_free = pages_.driver.free_memory();
  const ArenaLock lock = arena_.lock();
  const Budget& budget = lock->budget();
  const bool paging = lock->is_paging();
  const Reach reach{stream, order_.timeline.passed(), order_.timeline.passed()};
  Bytes largest = 0;
  Bytes with_moves =
      round_down(std::min(budget.room_under_limit(), surplus(device_free, budget.headroom())),
                 pages_.driver.traits().granularity);
  for (const Area* area : lock->spaces().main().areas(paging ? Backing::paged : Backing::plain)) {
    if (area->is_absent()) continue;
    for (const Block* block : area->free_blocks(kLargestSmallRequest + 1)) {
      if (!reach.can_take(*block)) continue;
      if (area->size_class == SizeClass::large) largest = std::max(largest, block->size);
      if (paging) with_moves += lock->table().whole_pages_in(block->range()).size;
    }
  }
  return std::max(largest, with_moves);
}

Snapshot Inspector::snapshot(const PoolId& only, bool with_history) {
  const ArenaLock lock = arena_.lock();
  Snapshot snapshot;
  for (const Space& space : lock->spaces().all()) {
    if (only == kMainPool || only == space.id) append_segments(space, snapshot.segments);
  }
  std::ranges::sort(snapshot.segments, {}, [](const SegmentView& s) { return s.range.start; });
  Ledger& ledger = lock->ledger();
  if (with_history && ledger.history().is_active()) {
    snapshot.history = ledger.history().records();
    ledger.record(
        {Action::snapshot, {Address{}, ledger.stats().active_bytes.all.current}, Stream{}, only});
  }
  return snapshot;
}

}  // namespace torch_pool
