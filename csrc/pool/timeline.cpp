#include "pool/timeline.h"

#include "base/errors.h"

namespace torch_pool {

void Timeline::record(Need need) {
  if (!fences_allowed_) return;
  Fence fence{now(), {}};
  for (const auto& [driver, gate] : accessors_) {
    const CaptureGate::Pass pass = gate->enter(need);
    if (!pass || !driver->traits().has_fences) return;
    fence.events.push_back(std::make_unique<Event>(*driver, driver->record_fence()));
    ++activity_.fences;
  }
  fences_.push_back(std::move(fence));
  ++recorded_;
}

void Timeline::poll(Need need) {
  while (!fences_.empty() && has_passed(fences_.front(), need)) {
    passed_ = fences_.front().epoch;
    fences_.pop_front();
  }
}

bool Timeline::has_passed(const Fence& fence, Need need) const {
  for (std::size_t at = 0; at < fence.events.size(); ++at) {
    const CaptureGate::Pass pass = accessors_[at].gate->enter(need);
    if (!pass || !fence.events[at]->has_passed()) return false;
  }
  return true;
}

std::vector<Epoch> Timeline::outstanding() const {
  std::vector<Epoch> epochs;
  epochs.reserve(fences_.size());
  for (const Fence& fence : fences_) epochs.push_back(fence.epoch);
  return epochs;
}

bool Timeline::covers(Epoch epoch) const {
  return epoch <= passed_ || (!fences_.empty() && epoch <= fences_.back().epoch);
}

void Timeline::order_after(Stream stream, Epoch epoch) {
  if (epoch <= passed_) return;
  const auto fence = std::ranges::lower_bound(fences_, epoch, {}, &Fence::epoch);
  TP_CHECK(fence != fences_.end(), "no fence covers the epoch");
  for (const auto& event : fence->events) {
    accessors_.front().driver->stream_wait(stream, event->handle());
  }
  ++activity_.stream_waits;
}

bool Timeline::synchronize(const std::vector<Accessor>& accessors, Need need) {
  for (const auto& [driver, gate] : accessors) {
    const CaptureGate::Pass pass = gate->enter(need);
    if (!pass) return false;
    driver->synchronize();
  }
  return true;
}

void Timeline::end_drain(Epoch epoch) {
  passed_ = std::max(passed_, epoch);
  while (!fences_.empty() && fences_.front().epoch <= passed_) fences_.pop_front();
}

}  // namespace torch_pool
