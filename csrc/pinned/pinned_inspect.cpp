// Statistics and the history of the pinned pool.

#include "pinned/pinned_pool.h"

namespace torch_pool {
namespace {

std::array<Tally*, 4> tallies_of(PinnedStats& stats) {
  return {&stats.active_blocks, &stats.active_bytes, &stats.segments, &stats.held_bytes};
}

}  // namespace

PinnedStats PinnedPool::stats() {
  collect_pending();
  return copy_under(mutex_, stats_);
}

void PinnedPool::reset_peaks() {
  const Lock lock(mutex_);
  for (Tally* tally : tallies_of(stats_)) tally->reset_peak();
  for (Durations* each : {&stats_.pinning, &stats_.unpinning}) each->longest = each->shortest = 0;
}

void PinnedPool::reset_totals() {
  const Lock lock(mutex_);
  for (Tally* tally : tallies_of(stats_)) tally->reset_totals();
  for (Durations* each : {&stats_.pinning, &stats_.unpinning}) each->total = each->count = 0;
}

void PinnedPool::configure_history(const HistoryOptions& options, bool clear) {
  const Lock lock(mutex_);
  history_.configure(options);
  if (clear) history_.clear();
}

void PinnedPool::log(Action action, Range range, const Origin* origin) {
  if (!history_.is_active()) return;
  Record record{action, range, Stream{}, kMainPool, origin != nullptr ? *origin : Origin{}};
  history_.add(record);
}

std::vector<Record> PinnedPool::history() {
  const Lock lock(mutex_);
  return history_.records();
}

std::vector<BlockView> PinnedPool::blocks() {
  const Lock lock(mutex_);
  std::vector<BlockView> views;
  heaps_.for_each_block([&](const Block& block) { views.push_back(view_of(block)); });
  return views;
}

}  // namespace torch_pool
