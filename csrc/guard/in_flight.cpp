#include "guard/in_flight.h"

namespace torch_pool {

void InFlight::hold(Stream stream, std::shared_ptr<void> thing) {
  Driver& driver = pool_.driver();
  std::shared_ptr<Event> event;
  driver.attempt([&] { event = record_unless_capturing(driver, stream); });
  const std::scoped_lock lock(mutex_);
  entries_.push_back({std::move(event), std::move(thing)});
}

void InFlight::hold_for_device(std::shared_ptr<void> thing) {
  std::unique_lock lock(mutex_);
  entries_.push_back({nullptr, std::move(thing)});
  lock.unlock();
  finish();
}

bool InFlight::collect() {
  std::list<Entry> finished;
  // If another thread is at it, there is no need to wait for that one.
  const std::unique_lock lock(mutex_, std::try_to_lock);
  if (!lock) return false;
  // Oldest first, and only as far as the first that is busy, so that a long queue stays cheap.
  pool_.driver().attempt([&] {
    for (auto entry = entries_.begin(); entry != entries_.end();) {
      if (entry->event && !entry->event->has_passed()) return;
      const auto next = std::next(entry);
      if (entry->event) finished.splice(finished.end(), entries_, entry);
      entry = next;
    }
  });
  return !finished.empty();
}

void InFlight::collect_all() {
  collect();
  std::unique_lock lock(mutex_);
  const bool needs_wait = std::ranges::any_of(entries_, [](const Entry& e) { return !e.event; });
  lock.unlock();
  if (needs_wait) finish();
}

bool InFlight::finish() {
  std::unique_lock lock(mutex_);
  if (entries_.empty()) return false;
  lock.unlock();
  bool idle = false;
  pool_.driver().attempt([&] { idle = synchronize(); });
  return idle;
}

bool InFlight::synchronize() {
  std::unique_lock lock(mutex_);
  std::list<Entry> held = std::exchange(entries_, {});
  lock.unlock();
  const auto keep = [&] {
    lock.lock();
    entries_.splice(entries_.begin(), held);
  };
  try {
    if (pool_.synchronize()) return true;
  } catch (const DriverError&) {
    keep();
    throw;
  }
  keep();
  return false;
}

}  // namespace torch_pool
