#include "arena/observation.h"

namespace torch_pool {

std::pair<Bytes, Bytes> Observation::take_recent_peak(Ledger::Reader reader) {
  const Arena::Lock lock = arena_.lock();
  return {ledger_.take_recent_peak(reader), ledger_.live()};
}

void Observation::reset_peaks() {
  const Arena::Lock lock = arena_.lock();
  ledger_.stats().reset_peaks();
}

void Observation::reset_totals() {
  const Arena::Lock lock = arena_.lock();
  ledger_.stats().reset_totals();
  activity_.reset();
}

void Observation::watch(Ledger::Watcher watcher) {
  const Arena::Lock lock = arena_.lock();
  ledger_.watch(std::move(watcher));
}

void Observation::configure_history(const HistoryOptions& options, bool clear) {
  const Arena::Lock lock = arena_.lock();
  ledger_.history().configure(options);
  if (clear) ledger_.history().clear();
}

void Observation::attach_tracker(History::Tracker tracker) {
  const Arena::Lock lock = arena_.lock();
  ledger_.history().attach(std::move(tracker));
}

bool Observation::annotate(Address address, const Origin& origin) {
  const Arena::Lock lock = arena_.lock();
  const Block* block = arena_.live().find(address);
  if (block != nullptr) arena_.log(Action::annotate, *block, &origin);
  return block != nullptr;
}

std::shared_ptr<void> Observation::stack_at(Address address) {
  const Arena::Lock lock = arena_.lock();
  const Block* block = arena_.live_block_around(address);
  return block != nullptr ? stack_of(*block) : nullptr;
}

std::shared_ptr<Journal> Observation::exchange_journal(std::shared_ptr<Journal> journal) {
  const Arena::Lock lock = arena_.lock();
  if (journal) {
    arena_.live().for_each([&](Address start, const Block& block) {
      journal->allocated(start, block.requested, stream_of(block));
    });
  }
  return ledger_.exchange_journal(std::move(journal));
}

void Observation::mark_step() {
  const Arena::Lock lock = arena_.lock();
  if (Journal* journal = ledger_.journal()) journal->step_ended();
}

}  // namespace torch_pool
