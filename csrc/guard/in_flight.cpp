#include "guard/in_flight.h"

namespace torch_pool {

void InFlight::hold(Stream stream, std::shared_ptr<void> thing) {
  Driver& driver = pool_.driver();
  std::shared_ptr<Event> event;
  attempt([&] { event = std::make_shared<Event>(driver, driver.record_event(stream)); });
  const std::scoped_lock lock(mutex_);
  entries_.push_back({std::move(event), std::move(thing)});
}

void InFlight::hold_for_device(std::shared_ptr<void> thing) {
  bool idle = false;
  attempt([&] { idle = pool_.synchronize(); });
  if (idle) return;
  const std::scoped_lock lock(mutex_);
  entries_.push_back({nullptr, std::move(thing)});
}

bool InFlight::collect() {
  std::list<Entry> finished;
  const std::scoped_lock lock(mutex_);
  if (entries_.empty() || pool_.is_capturing()) return false;
  // Oldest first, and only as far as the first that is busy, so that a long queue stays cheap.
  attempt([&] {
    for (auto entry = entries_.begin(); entry != entries_.end();) {
      if (entry->event && !entry->event->has_passed()) return;
      const auto next = std::next(entry);
      if (entry->event) finished.splice(finished.end(), entries_, entry);
      entry = next;
    }
  });
  return !finished.empty();
}

bool InFlight::finish() {
  std::unique_lock lock(mutex_);
  std::list<Entry> held = std::exchange(entries_, {});
  lock.unlock();
  bool idle = false;
  attempt([&] { idle = !held.empty() && pool_.synchronize(); });
  if (idle) return true;
  lock.lock();
  entries_.splice(entries_.begin(), held);
  return false;
}

}  // namespace torch_pool
