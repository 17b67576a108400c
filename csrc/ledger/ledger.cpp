#include "ledger/ledger.h"

namespace torch_pool {

template <typename Call>
void Ledger::shield(const Call& call) {
  std::string text;
  try {
    call();
    return;
  } catch (const std::exception& error) {
    text = error.what();
  } catch (...) {
    text = "an unknown error";
  }
  if (!std::exchange(has_complained_, true)) complaint_ = text;
}

void Ledger::count_gained(const PoolId& pool, SizeClass kind, Bytes size, Place place) {
  if (place == Place::host) {
    stats_.host_page_bytes.add(size);
    return;
  }
  stats_.held_bytes.add(kind, size);
  if (pool != kMainPool) stats_.held_by_private_pool[pool].add(kind, size);
}

void Ledger::count_released(const PoolId& pool, SizeClass kind, Bytes size, Place place) {
  if (place == Place::host) {
    stats_.host_page_bytes.remove(size);
    return;
  }
  stats_.held_bytes.remove(kind, size);
  if (pool != kMainPool) stats_.held_by_private_pool[pool].remove(kind, size);
}

void Ledger::record(Record record) {
  shield([&] { history_.add(record); });
  for (const History::Tracker& tracker : history_.trackers()) shield([&] { tracker(record); });
}

Bytes Ledger::take_recent_peak(Reader reader) {
  for (Bytes& peak : unread_peaks_) peak = std::max(peak, recent_peak_);
  recent_peak_ = live();
  return std::exchange(unread_peaks_.at(static_cast<std::size_t>(reader)), 0);
}

void Ledger::watch(Watcher watcher) {
  watcher_ = std::move(watcher);
  band_ = {};
  if (watcher_) tell_watcher();
}

void Ledger::tell_watcher() {
  shield([&] { band_ = watcher_(stats_.active_bytes.all.current); });
}

}  // namespace torch_pool
