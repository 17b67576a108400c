#include "arena/observation.h"

namespace torch_pool {

std::pair<Bytes, Bytes> Observation::take_recent_peak(Ledger::Reader reader) {
  const ArenaLock lock = arena_.lock();
  return {lock->ledger().take_recent_peak(reader), lock->ledger().live()};
}

void Observation::reset_peaks() {
  const ArenaLock lock = arena_.lock();
  lock->ledger().stats().reset_peaks();
}

void Observation::reset_totals() {
  const ArenaLock lock = arena_.lock();
  lock->ledger().stats().reset_totals();
  activity_.reset();
}

void Observation::watch(Ledger::Watcher watcher) {
  const ArenaLock lock = arena_.lock();
  lock->ledger().watch(std::move(watcher));
}

void Observation::configure_history(const HistoryOptions& options, bool clear) {
  const ArenaLock lock = arena_.lock();
  lock->ledger().history().configure(options);
  if (clear) lock->ledger().history().clear();
}

void Observation::attach_tracker(History::Tracker tracker) {
  const ArenaLock lock = arena_.lock();
  lock->ledger().history().attach(std::move(tracker));
}

bool Observation::annotate(Address address, const Origin& origin) {
  const ArenaLock lock = arena_.lock();
  const Block* block = lock->live().find(address);
  if (block != nullptr) lock->log(Action::annotate, *block, &origin);
  return block != nullptr;
}

std::shared_ptr<void> Observation::stack_at(Address address) {
  const ArenaLock lock = arena_.lock();
  const Block* block = lock->live_block_around(address);
  return block != nullptr ? stack_of(*block) : nullptr;
}

std::shared_ptr<Journal> Observation::exchange_journal(std::shared_ptr<Journal> journal) {
  const ArenaLock lock = arena_.lock();
  if (journal) {
    lock->live().for_each([&](Address start, const Block& block) {
      journal->allocated(start, block.requested, stream_of(block));
    });
  }
  return lock->ledger().exchange_journal(std::move(journal));
}

void Observation::mark_step() {
  const ArenaLock lock = arena_.lock();
  if (Journal* journal = lock->ledger().journal()) journal->step_ended();
}

}  // namespace torch_pool
