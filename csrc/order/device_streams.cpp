#include "order/device_streams.h"

namespace torch_pool {

void DeviceStreams::note(Stream stream) {
  if (driver_->is_lasting(stream)) return;
  const std::scoped_lock lock(mutex_);
  external_.insert(stream);
}

void DeviceStreams::keep_only(const std::set<Stream>& owners) {
  const std::scoped_lock lock(mutex_);
  std::erase_if(external_, [&](Stream stream) { return !owners.contains(stream); });
}

bool DeviceStreams::can_fence(std::optional<Stream> current) const {
  const std::scoped_lock lock(mutex_);
  return !captures_.any() &&
         std::ranges::all_of(external_, [&](Stream stream) { return stream == current; });
}

bool DeviceStreams::record_fence(std::optional<Stream> current, Events& events) {
  if (!can_fence(current)) return false;
  std::vector<Stream> streams = driver_->lasting_streams();
  if (current && !driver_->is_lasting(*current)) streams.push_back(*current);
  return std::ranges::all_of(streams, [&](Stream stream) {
    return events.emplace_back(record_unless_capturing(*driver_, stream)) != nullptr;
  });
}

void DeviceStreams::synchronize() {
  // The wait for the whole device holds up other threads' launches, and a wait for one stream does
  // not. So most of the waiting is done stream by stream.
  for (const Stream stream : driver_->lasting_streams()) {
    if (const auto event = record_unless_capturing(*driver_, stream)) event->host_wait();
  }
  driver_->synchronize();
}

}  // namespace torch_pool
