#include "sim/sim_streams.h"

#include <algorithm>

#include "base/errors.h"

namespace torch_pool {
namespace {

void include(Clock& clock, const Clock& other) {
  for (const auto& [queue, count] : other) clock[queue] = std::max(clock[queue], count);
}

bool conflict(const Task& a, const Task& b) {
  if (a.owner == 0 || b.owner == 0 || a.owner == b.owner) return false;
  return std::ranges::any_of(a.extents, [&](const Extent& mine) {
    return std::ranges::any_of(b.extents, [&](const Extent& its) { return mine.overlaps(its); });
  });
}

}  // namespace

void SimStreams::submit(QueueId queue, Task task) {
  Queue& own = queues_[queue];
  for (const auto& [id, other] : queues_) {
    const auto known = own.clock.find(id);
    const std::uint64_t ordered = known == own.clock.end() ? 0 : known->second;
    for (std::size_t at = surplus(ordered, other.done); at < other.waiting.size(); ++at) {
      TP_CHECK(!conflict(task, other.waiting[at].task), "two streams race for the same memory");
    }
  }
  own.waiting.push_back({std::move(task), own.clock});
  ++own.clock[queue];
}

Clock SimStreams::moment(int device) const {
  Clock clock;
  for (const auto& [id, queue] : queues_) {
    if (id.first == device) include(clock, queue.clock);
  }
  return clock;
}

std::vector<Stream> SimStreams::streams_of(int device) const {
  std::vector<Stream> streams;
  for (const auto& [id, queue] : queues_) {
    if (id.first == device) streams.push_back(id.second);
  }
  return streams;
}

void SimStreams::wait(QueueId queue, const Clock& moment) { include(queues_[queue].clock, moment); }

bool SimStreams::has_passed(const Clock& moment) const {
  return std::ranges::all_of(
      moment, [&](const auto& entry) { return queues_.at(entry.first).done >= entry.second; });
}

void SimStreams::run_until(const Clock& moment) {
  // A clock includes all that its tasks wait for, so every round finds a task that is ready.
  while (!has_passed(moment)) {
    for (const auto& [id, count] : moment) {
      Queue& queue = queues_.at(id);
      while (queue.done < count && has_passed(queue.waiting.front().after)) {
        const Entry entry = std::move(queue.waiting.front());
        queue.waiting.pop_front();
        ++queue.done;
        if (entry.task.body) entry.task.body();
      }
    }
  }
}

void SimStreams::run(QueueId queue, std::uint64_t count) {
  const Queue& own = queues_[queue];
  count = std::min<std::uint64_t>(count, own.waiting.size());
  if (count == 0) return;
  Clock moment = own.waiting[count - 1].after;
  moment[queue] = own.done + count;
  run_until(moment);
}

bool SimStreams::will_touch(Range addresses) const {
  return std::ranges::any_of(queues_, [&](const auto& entry) {
    return std::ranges::any_of(entry.second.waiting, [&](const Entry& waiting) {
      return waiting.task.addresses.overlaps(addresses);
    });
  });
}

}  // namespace torch_pool
