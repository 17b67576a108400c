#include "order/pending_frees.h"

#include <algorithm>
#include <ranges>
#include <set>
#include <utility>

namespace torch_pool {
namespace {

constexpr std::size_t kQueuesKept = 8;

/// Null if it cannot be recorded now.
std::shared_ptr<Event> event_after(const Use& use) {
  std::shared_ptr<Event> event;
  use.driver->attempt([&] { event = record_unless_capturing(*use.driver, use.stream); });
  return event;
}

}  // namespace

void PendingFrees::add(Block& block, const std::vector<Use>& uses) {
  Entry entry{&block, {}};
  entry.waits.reserve(uses.size());
  for (const Use& use : uses) {
    // A wait is found by its stream, so a block has only one for each.
    if (std::ranges::count(entry.waits, use, &Wait::use) > 0) continue;
    entry.waits.push_back({use, use.driver->is_lasting(use.stream) ? event_after(use) : nullptr});
  }
  put(std::move(entry));
}

void PendingFrees::put(Entry entry) {
  const std::scoped_lock lock(mutex_);
  if (entry.waits.empty()) {
    finished_.push_back(entry.block);
    return;
  }
  const std::uint64_t age = entry.age = ++added_;
  for (const Wait& wait : entry.waits)
    (wait.event ? queues_ : put_off_)[wait.use].push_back({age, wait});
  any_put_off_.store(!put_off_.empty(), std::memory_order_release);
  entries_.emplace(age, std::move(entry));
}

void PendingFrees::poll() {
  for (const Use& use : any_put_off_ ? streams_of(put_off_) : std::vector<Use>{}) {
    if (use.driver->is_lasting(use.stream)) record_put_off(use);
  }
  for (const Use& use : streams_of(queues_)) {
    while (const std::optional<Item> first = first_of(use)) {
      if (!first->wait.event->has_passed()) break;
      end_wait(*first);
    }
  }
}

std::vector<Use> PendingFrees::streams_of(const Queues& queues) const {
  const std::scoped_lock lock(mutex_);
  const auto uses = std::views::keys(queues);
  return {uses.begin(), uses.end()};
}

void PendingFrees::record_put_off(const Use& use) {
  std::unique_lock lock(mutex_);
  if (!put_off_.contains(use)) return;
  const std::uint64_t youngest = added_;  // The event does not cover blocks that are added later.
  lock.unlock();
  const std::shared_ptr<Event> event = event_after(use);
  if (!event) return;
  const std::scoped_lock relocked(mutex_);
  while (put_off_.contains(use) && put_off_[use].front().age <= youngest) {
    const std::uint64_t age = put_off_[use].front().age;
    Wait& wait = *std::ranges::find(entries_.at(age).waits, use, &Wait::use);
    unqueue(wait, age);
    wait.event = event;
    queues_[use].push_back({age, wait});
  }
}

void PendingFrees::wait_for_all() {
  std::vector<Item> items;
  {
    const std::scoped_lock lock(mutex_);
    for (const auto& [age, entry] : entries_) {
      for (const Wait& wait : entry.waits) items.push_back({age, wait});
    }
  }
  std::set<StreamCalls*> finished_devices;
  for (const Item& item : items) {
    const auto& [use, event] = item.wait;
    if (event) {
      event->host_wait();
    } else if (finished_devices.insert(use.driver).second) {
      use.driver->synchronize();
    }
    end_wait(item);
  }
}

std::optional<PendingFrees::Item> PendingFrees::first_of(const Use& use) const {
  const std::scoped_lock lock(mutex_);
  const auto queue = queues_.find(use);
  if (queue == queues_.end() || queue->second.empty()) return std::nullopt;
  return queue->second.front();
}

/// Does nothing if another thread has ended that wait already.
void PendingFrees::end_wait(const Item& item) {
  std::shared_ptr<Event> event;  // Dropping it is a driver call.
  const std::scoped_lock lock(mutex_);
  const auto entry = entries_.find(item.age);
  if (entry == entries_.end()) return;
  std::vector<Wait>& waits = entry->second.waits;
  const auto wait = std::ranges::find(waits, item.wait.use, &Wait::use);
  if (wait == waits.end()) return;
  unqueue(*wait, item.age);
  event = std::move(wait->event);
  waits.erase(wait);
  if (!waits.empty()) return;
  finished_.push_back(entry->second.block);
  entries_.erase(entry);
}

/// Takes a wait out of its stream's queue, or out of those that are put off.
void PendingFrees::unqueue(const Wait& wait, std::uint64_t age) {
  Queues& queues = wait.event ? queues_ : put_off_;
  const auto queue = queues.find(wait.use);
  std::deque<Item>& items = queue->second;
  items.front().age == age
      ? items.pop_front()
      : static_cast<void>(items.erase(std::ranges::find(items, age, &Item::age)));
  // Making a queue takes two calls of `malloc`, so a few stay for the next free.
  if (items.empty() && (!wait.event || queues.size() > kQueuesKept)) queues.erase(queue);
  any_put_off_.store(!put_off_.empty(), std::memory_order_release);
}

bool PendingFrees::empty() const {
  const std::scoped_lock lock(mutex_);
  return entries_.empty() && finished_.empty();
}

std::vector<Block*> PendingFrees::take_finished() {
  const std::scoped_lock lock(mutex_);
  return std::exchange(finished_, {});
}

const PendingFrees::Entry* PendingFrees::find_oldest(const Filter& filter) const {
  const auto recorded = [](const Wait& wait) { return wait.event != nullptr; };
  for (const auto& [age, entry] : entries_) {
    if (std::ranges::all_of(entry.waits, recorded) && filter(*entry.block)) return &entry;
  }
  return nullptr;
}

const Block* PendingFrees::oldest(const Filter& filter) const {
  const std::scoped_lock lock(mutex_);
  const Entry* entry = find_oldest(filter);
  return entry != nullptr ? entry->block : nullptr;
}

std::optional<PendingFrees::Entry> PendingFrees::take_oldest(const Filter& filter) {
  const std::scoped_lock lock(mutex_);
  const Entry* entry = find_oldest(filter);
  if (entry == nullptr) return std::nullopt;
  for (const Wait& wait : entry->waits) unqueue(wait, entry->age);
  return std::move(entries_.extract(entry->age).mapped());
}

Bytes PendingFrees::recount() const {
  const std::scoped_lock lock(mutex_);
  std::vector<Block*> blocks = finished_;
  for (const auto& [age, entry] : entries_) blocks.push_back(entry.block);
  Bytes total = 0;
  for (const Block* block : blocks) {
    TP_CHECK(block->state == BlockState::pending, "a waiting block is not pending");
    total += block->size;
  }
  return total;
}

}  // namespace torch_pool
