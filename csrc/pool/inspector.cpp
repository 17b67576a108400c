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

}  // namespace

Stats Inspector::stats() {
  const Arena::Lock lock = arena_.lock();
  sample_splits();
  Stats stats = arena_.ledger().stats();
  stats.demoted_bytes = arena_.demoted().bytes();
  stats.stash_bytes = pauser_.buffer_bytes() + pages_.budget.kept_on_host();
  stats.inherited_bytes = pages_.budget.inherited();
  stats.activity = activity_.read();
  stats.ignored_driver_errors = pages_.driver.ignored_errors();
  return stats;
}

void Inspector::sample() {
  const Arena::Lock lock = arena_.lock();
  sample_stranded();
  spiller_.sample();
}

// The stranded bytes matter most at the peak, and cost too much to follow all the time. The more
// blocks there are to go over, the more misses pass between two samples.
void Inspector::note_miss() {
  constexpr std::uint64_t kBlocksPerMiss = 64;
  const Arena::Lock lock = arena_.lock();
  const Stats& stats = arena_.ledger().stats();
  if (stats.held_bytes.all.current < stats.held_bytes.all.peak ||
      ++misses_unsampled_ < stats.live_blocks.of(SizeClass::large).current / kBlocksPerMiss) {
    return;
  }
  misses_unsampled_ = 0;
  sample_stranded();
}

void Inspector::sample_stranded() {
  if (!arena_.transit().is_idle()) return;  // Pages in transit would count.
  Bytes stranded = 0;
  for (const Space& space : arena_.spaces().all()) {
    if (!space.is_present()) continue;
    stranded += space.free_bytes();
    for (const Area* area : space.areas()) stranded -= idle_bytes(*area, pages_.table);
  }
  arena_.ledger().stats().stranded_bytes.set(surplus(stranded, arena_.demoted().unused_bytes()));
}

void Inspector::sample_splits() {
  std::array<Bytes, 2> blocks{};
  std::array<Bytes, 2> bytes{};
  for (const Space& space : arena_.spaces().all()) {
    if (space.plain.held == 0) continue;
    for (const Area* area : space.areas(Backing::plain)) {
      for (const Block* block : area->free_blocks()) {
        if (block->fills_its_range()) continue;
        ++blocks.at(static_cast<std::size_t>(area->size_class));
        bytes.at(static_cast<std::size_t>(area->size_class)) += block->size;
      }
    }
  }
  arena_.ledger().stats().split_blocks.set(blocks[0], blocks[1]);
  arena_.ledger().stats().split_bytes.set(bytes[0], bytes[1]);
}

Bytes Inspector::live_bytes() {
  const Arena::Lock lock = arena_.lock();
  return arena_.ledger().live();
}

Account Inspector::account() {
  Account account{pages_.driver.traits().ordinal, pages_.driver.traits().capacity};
  pages_.driver.attempt([&] { account.device_free = pages_.driver.free_memory(); });
  const Arena::Lock lock = arena_.lock();
  const Ledger& ledger = arena_.ledger();
  account.budget = pages_.budget.total();
  account.limit = pages_.budget.limit();
  account.inherited = pages_.budget.inherited();
  account.reserved = pages_.budget.reserved();
  account.headroom = pages_.budget.headroom();
  account.held = ledger.held();
  account.live = ledger.live();
  account.pending = ledger.stats().pending_bytes.current;
  account.on_host = ledger.on_host();
  account.paused = ledger.stats().paused_bytes.current;
  for (const Space& space : arena_.spaces().all()) {
    if (!space.can_give()) account.private_free += space.free_bytes();
  }
  return account;
}

Books Inspector::books() {
  const Arena::Lock lock = arena_.lock();
  const Ledger& ledger = arena_.ledger();
  const Stats& stats = ledger.stats();
  Bytes idle =
      surplus(ledger.backed(), stats.active_bytes.all.current + arena_.demoted().unused_bytes());
  for (const Space& space : arena_.spaces().all()) {
    if (!space.can_give()) idle = surplus(idle, space.free_bytes());
  }
  return {
      .held = ledger.held(),
      .live = ledger.live(),
      .idle = std::min(idle, ledger.held()),
      .reserved = pages_.budget.floor(),
      .limit = pages_.budget.limit(),
      .headroom = pages_.budget.headroom(),
      .on_host = ledger.on_host() + std::min(stats.paused_bytes.current, pauser_.buffer_bytes()),
      .demoted = arena_.demoted().bytes(),
      .allocations = stats.live_blocks.all.ever_added,
      .is_capturing = order_.captures.any()};
}

Shortage Inspector::shortage(Bytes requested, Purpose purpose) {
  Shortage shortage{account(), requested, purpose};
  const Arena::Lock lock = arena_.lock();
  shortage.lacks_addresses =
      requested <= shortage.capacity && pages_.budget.addresses_left() < 2 * requested;
  shortage.capturing = order_.captures.any();
  return shortage;
}

void Inspector::add_details(Shortage& shortage) {
  pages_.driver.attempt([&] { shortage.in_process = pages_.driver.process_memory(); });
  const Arena::Lock lock = arena_.lock();
  for (const Area* area : arena_.spaces().giving_areas(std::nullopt)) {
    const Bytes idle = idle_bytes(*area, pages_.table);
    shortage.idle += idle;
    shortage.idle_in_smallest_pages +=
        area->backing == Backing::paged ? whole_granules(*area, pages_.driver.traits().granularity)
                                        : idle;
  }
  arena_.live().for_each([&](Address /*start*/, const Block& block) {
    Bytes size = block.size;
    for (Bytes& larger : shortage.largest) {
      if (size > larger) std::swap(size, larger);
    }
  });
}

Bytes Inspector::largest_request(Stream stream) {
  const Bytes device_free = pages_.driver.free_memory();
  const Arena::Lock lock = arena_.lock();
  const Budget& budget = pages_.budget;
  const bool paging = arena_.is_paging();
  const Reach reach{stream, order_.timeline.passed(), order_.timeline.passed()};
  Bytes largest = 0;
  Bytes with_moves =
      round_down(std::min(budget.room_under_limit(), surplus(device_free, budget.headroom())),
                 pages_.driver.traits().granularity);
  for (const Area* area : arena_.spaces().main().areas(paging ? Backing::paged : Backing::plain)) {
    if (area->is_absent()) continue;
    for (const Block* block : area->free_blocks(kLargestSmallRequest + 1)) {
      if (!reach.can_take(*block)) continue;
      if (area->size_class == SizeClass::large) largest = std::max(largest, block->size);
      if (paging) with_moves += pages_.table.whole_pages_in(block->range()).size;
    }
  }
  return std::max(largest, with_moves);
}

Snapshot Inspector::snapshot(const PoolId& only, bool with_history) {
  const Arena::Lock lock = arena_.lock();
  Snapshot snapshot;
  for (const Space& space : arena_.spaces().all()) {
    if (only == kMainPool || only == space.id) append_segments(space, snapshot.segments);
  }
  std::ranges::sort(snapshot.segments, {}, [](const SegmentView& s) { return s.range.start; });
  Ledger& ledger = arena_.ledger();
  if (with_history && ledger.history().is_active()) {
    snapshot.history = ledger.history().records();
    ledger.record(
        {Action::snapshot, {Address{}, ledger.stats().active_bytes.all.current}, Stream{}, only});
  }
  return snapshot;
}

}  // namespace torch_pool
