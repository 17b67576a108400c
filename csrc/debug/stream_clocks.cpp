#include "debug/stream_clocks.h"

namespace torch_pool {
namespace {

void catch_up(std::vector<std::uint64_t>& clock, const std::vector<std::uint64_t>& other) {
  clock.resize(std::max(clock.size(), other.size()));
  for (std::size_t lane = 0; lane < other.size(); ++lane) {
    clock[lane] = std::max(clock[lane], other[lane]);
  }
}

}  // namespace

std::size_t StreamClocks::lane_of(const Lock& /*lock*/, Queue queue) {
  const auto [found, is_new] = lanes_.try_emplace(queue, clocks_.size());
  if (is_new) clocks_.emplace_back(lanes_.size());
  return found->second;
}

StreamClocks::Moment StreamClocks::tick(Queue queue) {
  const Lock lock(mutex_);
  const std::size_t lane = lane_of(lock, queue);
  return {lane, ++clocks_[lane][lane]};
}

bool StreamClocks::comes_before(Moment moment, Queue queue) {
  const Lock lock(mutex_);
  const auto has_seen = [&](const Clock& clock) {
    return moment.lane < clock.size() && clock[moment.lane] >= moment.count;
  };
  const std::size_t lane = lane_of(lock, queue);
  return has_seen(clocks_[lane]) || has_seen(host_);
}

void StreamClocks::record(EventId event, Queue queue) {
  const Lock lock(mutex_);
  const std::size_t lane = lane_of(lock, queue);
  events_[event] = clocks_[lane];
}

void StreamClocks::forget(EventId event) {
  const Lock lock(mutex_);
  events_.erase(event);
}

void StreamClocks::stream_waits(Queue queue, EventId event) {
  const Lock lock(mutex_);
  const std::size_t lane = lane_of(lock, queue);
  catch_up(clocks_[lane], events_[event]);
}

void StreamClocks::host_waits_for_event(EventId event) {
  const Lock lock(mutex_);
  catch_up(host_, events_[event]);
}

void StreamClocks::host_waits_for_stream(Queue queue) {
  const Lock lock(mutex_);
  const std::size_t lane = lane_of(lock, queue);
  catch_up(host_, clocks_[lane]);
}

void StreamClocks::host_waits_for_device(int device) {
  const Lock lock(mutex_);
  for (const auto& [queue, lane] : lanes_) {
    if (queue.device == device) catch_up(host_, clocks_[lane]);
  }
}

}  // namespace torch_pool
