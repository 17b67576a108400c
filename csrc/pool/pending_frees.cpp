#include "pool/pending_frees.h"

#include "base/errors.h"

namespace torch_pool {

void PendingFrees::add(Block& block, const std::vector<Use>& uses, Events events) {
  Entry& entry = entries_.emplace_back(Entry{&block, {}});
  entry.waits.reserve(uses.size());
  for (const Use& use : uses) entry.waits.push_back({use, nullptr});
  if (events == Events::record) attempt([&] { record_events(entry); });
}

void PendingFrees::record_events(Entry& entry) {
  // A captured use queued no work. It only had to keep the block out of the rest of its capture.
  std::erase_if(entry.waits, [](const Wait& wait) { return wait.use.captured; });
  for (auto& [use, event] : entry.waits) {
    if (event || use.driver->is_capturing(use.stream)) continue;
    event = std::make_shared<Event>(*use.driver, use.driver->record_event(use.stream));
  }
}

void PendingFrees::collect(const std::function<void(Block&)>& finish) {
  // Events of one stream pass in order, so one that has not passed saves querying the later ones.
  std::vector<Use> busy;
  const auto is_over = [&](const Wait& wait) {
    if (!wait.event || std::ranges::find(busy, wait.use) != busy.end()) return false;
    if (wait.event->has_passed()) return true;
    busy.push_back(wait.use);
    return false;
  };
  for (auto entry = entries_.begin(); entry != entries_.end();) {
    record_events(*entry);
    while (!entry->waits.empty() && is_over(entry->waits.back())) entry->waits.pop_back();
    if (entry->waits.empty()) {
      Block& block = *entry->block;
      entry = entries_.erase(entry);
      finish(block);
    } else {
      ++entry;
    }
  }
}

Block* PendingFrees::oldest(const Filter& filter) const {
  const auto recorded = [](const Wait& wait) { return wait.event != nullptr; };
  for (const auto& [block, waits] : entries_) {
    if (std::ranges::all_of(waits, recorded) && filter(*block)) return block;
  }
  return nullptr;
}

void PendingFrees::order_after(Block& block, Driver& driver, Stream stream) {
  const auto entry = std::ranges::find(entries_, &block, &Entry::block);
  for (const Wait& wait : entry->waits) driver.stream_wait(stream, wait.event->handle());
  entries_.erase(entry);
}

std::vector<std::shared_ptr<Event>> PendingFrees::events() const {
  std::vector<std::shared_ptr<Event>> found;
  for (const Entry& entry : entries_) {
    for (const Wait& wait : entry.waits) {
      if (wait.event) found.push_back(wait.event);
    }
  }
  return found;
}

Bytes PendingFrees::recount() const {
  Bytes total = 0;
  for (const Entry& entry : entries_) {
    TP_CHECK(entry.block->state == BlockState::pending, "a waiting block is not pending");
    total += entry.block->size;
  }
  return total;
}

}  // namespace torch_pool
