#pragma once

#include "arena/arena_lock.h"

namespace torch_pool {

/// The one way to observe a pool as it works: peaks, watchers, the history and the journal.
class Observation {
 public:
  Observation(SharedArena& arena, ActivityLog& activity) : arena_(arena), activity_(activity) {}

  /// The most bytes that were live since that reader's last call, and the bytes live now.
  [[nodiscard]] std::pair<Bytes, Bytes> take_recent_peak(Ledger::Reader reader);
  void reset_peaks();
  void reset_totals();
  /// As `Ledger::watch`. The watcher runs under the lock, so it must be brief.
  void watch(Ledger::Watcher watcher);

  void configure_history(const HistoryOptions& options, bool clear);
  void attach_tracker(History::Tracker tracker);
  /// Adds a note about a live block to the history. False if there is no such block.
  bool annotate(Address address, const Origin& origin);
  /// Of the allocation around `address`, if the history kept one.
  [[nodiscard]] std::shared_ptr<void> stack_at(Address address);

  /// Tells `journal` of the blocks that are live, and of every change. Returns the one it replaces.
  std::shared_ptr<Journal> exchange_journal(std::shared_ptr<Journal> journal);
  void mark_step();

 private:
  SharedArena& arena_;
  ActivityLog& activity_;
};

}  // namespace torch_pool
