#include "order/timeline.h"

namespace torch_pool {
namespace {

/// A kernel that runs for long keeps every fence from passing. Beyond this many, the newest one
/// takes the place of the one before it.
constexpr std::size_t kMostFences = 64;

}  // namespace

std::vector<Epoch> Timeline::outstanding() const {
  const std::scoped_lock lock(mutex_);
  std::vector<Epoch> epochs;
  epochs.reserve(fences_.size());
  for (const auto& [epoch, fence] : fences_) epochs.push_back(epoch);
  return epochs;
}

bool Timeline::covers(Epoch epoch) const {
  const std::scoped_lock lock(mutex_);
  return epoch <= passed_ || (!fences_.empty() && epoch <= fences_.rbegin()->first);
}

void Timeline::add_peer(std::shared_ptr<DeviceStreams> peer) {
  const std::scoped_lock lock(mutex_);
  if (std::ranges::count(devices_, peer) == 0) devices_.push_back(std::move(peer));
}

void Timeline::record(std::optional<Stream> current) {
  if (!fences_allowed_ || !own_.can_fence(current)) return;
  // The number is taken first. What is freed while the events are recorded waits for the next one.
  const Epoch epoch = now_++;
  auto fence = std::make_shared<Fence>();
  for (const auto& device : copy_under(mutex_, devices_)) {
    bool complete = false;
    own_.driver().attempt([&] {
      complete =
          device->record_fence(device.get() == &own_ ? current : std::nullopt, fence->events);
    });
    if (!complete) return;
    activity_.count(&Activity::fences);
  }
  decltype(fences_)::node_type replaced;
  const std::scoped_lock lock(mutex_);
  if (epoch <= passed_) return;
  fences_.emplace(epoch, fence);
  if (fences_.size() > kMostFences) replaced = fences_.extract(std::prev(fences_.end(), 2));
}

std::pair<Epoch, std::shared_ptr<Timeline::Fence>> Timeline::fence_from(Epoch epoch) const {
  const std::scoped_lock lock(mutex_);
  const auto found = fences_.lower_bound(epoch);
  if (found == fences_.end()) return {};
  return *found;
}

void Timeline::poll() {
  for (;;) {
    const auto [epoch, fence] = fence_from(0);
    if (!fence) return;
    for (std::size_t at = fence->passed; at < fence->events.size(); fence->passed = ++at) {
      if (!fence->events[at]->has_passed()) return;
    }
    pass(epoch);
  }
}

void Timeline::wait_for(Epoch epoch) {
  const auto [found, fence] = fence_from(epoch);
  if (!fence) return;
  for (const std::shared_ptr<Event>& event : fence->events) event->host_wait();
  pass(found);
}

void Timeline::pass(Epoch epoch) {
  std::vector<std::shared_ptr<Fence>> over;  // Dropping an event is a driver call.
  const std::scoped_lock lock(mutex_);
  passed_ = std::max(passed_.load(), epoch);
  while (!fences_.empty() && fences_.begin()->first <= epoch) {
    over.push_back(std::move(fences_.extract(fences_.begin()).mapped()));
  }
}

void Timeline::order_after(Stream stream, Epoch epoch) {
  const std::shared_ptr<Fence> fence = fence_from(epoch).second;
  if (epoch <= passed_) return;
  TP_CHECK(fence, "no fence covers the epoch");
  for (std::size_t at = fence->passed; at < fence->events.size(); ++at) {
    own_.driver().stream_wait(stream, fence->events[at]->handle());
  }
  activity_.count(&Activity::stream_waits);
}

bool Timeline::synchronize() {
  if (own_.captures().any()) return false;
  const Epoch epoch = now_++;
  wait_for_devices();
  pass(epoch);
  return true;
}

void Timeline::wait_for_devices() {
  for (const auto& device : copy_under(mutex_, devices_)) device->synchronize();
}

}  // namespace torch_pool
