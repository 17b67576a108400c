#include "memory/device_ptr.h"

namespace torch_pool {
namespace {

template <typename... Ends>
void hold_until_done(Buffer& buffer, Stream stream, const Ends&... ends) {
  InFlight& in_flight = buffer.guard()->in_flight();
  in_flight.hold(stream, std::make_shared<std::tuple<Ends...>>(ends...));
  in_flight.collect();
}

}  // namespace

long DevicePtr::shared_count() const {
  if (!in_forked_child()) buffer_->guard()->in_flight().collect();
  return buffer_.use_count();
}

DevicePtr DevicePtr::moved_by(std::int64_t bytes) const {
  DevicePtr moved = *this;
  moved.offset_ += static_cast<Bytes>(bytes);  // A step before the start wraps far past the end.
  if (moved.offset_ > buffer_->range().size) {
    throw OutOfBounds("a step of " + std::to_string(bytes) + " bytes from offset " +
                      std::to_string(offset_) + " leaves a buffer of " +
                      std::to_string(buffer_->range().size) + " bytes");
  }
  return moved;
}

void DevicePtr::keep_for(Stream stream) const {
  if (in_forked_child() || buffer_->driver().is_capturing(stream)) return;
  hold_until_done(*buffer_, stream, buffer_);
}

void DevicePtr::require_room(Bytes size, const char* end) const {
  if (size == 0) throw InvalidSize("cannot copy zero bytes");
  if (size <= range().size) return;
  throw OutOfBounds("cannot copy " + std::to_string(size) + " bytes: the " + end + " has " +
                    std::to_string(range().size) + " from its offset on");
}

void DevicePtr::copy_from_host(const HostSpan& from, Stream stream, Completion completion) const {
  require_room(from.range.size, "destination");
  copy_with_host(range().start, from.range.start, from, stream, completion);
}

void DevicePtr::copy_to_host(const HostSpan& to, Stream stream, Completion completion) const {
  require_room(to.range.size, "source");
  copy_with_host(to.range.start, range().start, to, stream, completion);
}

void DevicePtr::copy_with_host(Address to, Address from, const HostSpan& host, Stream stream,
                               Completion completion) const {
  require_own_process();
  Driver& driver = buffer_->driver();
  const bool captured = driver.is_capturing(stream);
  if (completion == Completion::wait && captured) {
    throw Error("a copy cannot wait during a graph capture; use its _async form");
  }
  if (completion == Completion::queue &&
      !(driver.is_pinned(host.range.start) &&
        driver.is_pinned(host.range.start + (host.range.size - 1)))) {
    throw WrongKind("an asynchronous copy needs pinned host memory, and this buffer is pageable");
  }
  buffer_->prepare_for(stream);
  driver.copy(stream, to, {from, host.range.size});
  if (completion == Completion::wait) {
    driver.insist([&] { wait_for(driver, stream); });
  } else if (!captured) {
    hold_until_done(*buffer_, stream, buffer_, host.owner);
  }
}

void DevicePtr::copy_from_device(const DevicePtr& from, Bytes size, Stream stream,
                                 Stream source_stream) const {
  require_room(size, "destination");
  from.require_room(size, "source");
  if (from.buffer_->guard() != buffer_->guard()) {
    std::vector<std::byte> staging(std::min(size, 64 * kMiB));
    for (Bytes done = 0; done < size; done += staging.size()) {
      const HostSpan part{
          {from_pointer<Address>(staging.data()), std::min(staging.size(), size - done)}, nullptr};
      const auto step = static_cast<std::int64_t>(done);
      from.moved_by(step).copy_to_host(part, source_stream, Completion::wait);
      moved_by(step).copy_from_host(part, stream, Completion::wait);
    }
    return;
  }
  const Range source{from.range().start, size};
  if (source.overlaps({range().start, size})) {
    throw OutOfBounds("cannot copy " + std::to_string(size) + " bytes between ranges that overlap");
  }
  buffer_->prepare_for(stream);
  from.buffer_->prepare_for(stream);
  const bool captured = buffer_->driver().is_capturing(stream);
  buffer_->driver().copy(stream, range().start, source);
  if (!captured) hold_until_done(*buffer_, stream, buffer_, from.buffer_);
}

}  // namespace torch_pool
