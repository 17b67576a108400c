#pragma once

#include <array>
#include <memory>
#include <span>
#include <vector>

#include "driver/device.h"

namespace torch_pool {

enum class EventHandle : std::uintptr_t {};

/// A hash of some bytes. It is comparable only with others from the same device and process.
using Fingerprint = std::array<std::uint64_t, 2>;

struct StreamOptions {
  int priority = 0;          ///< Lower runs first.
  bool non_blocking = true;  ///< Whether it is free of the default stream's order.

  auto operator<=>(const StreamOptions&) const = default;
};

/// Streams, events and queued work. No call here harms a graph capture on another stream.
///
/// Note [Other contexts]. A thread may make a green context current, or one of its own. The null
/// handle then names that context's default stream, which is not ordered with the primary one's.
/// `Stream{}` always means the primary one's. The other gets CUDA's handle for "the current
/// context's default stream", and is external like any stream that its owner may destroy.
class StreamCalls : public virtual Device {
 public:
  /// The *lasting* streams, whose handles stay valid: the default one, PyTorch's, and those from
  /// `create_stream`. Any other stream is *external*, and its owner may destroy it at any time.
  [[nodiscard]] virtual std::vector<Stream> lasting_streams() = 0;
  [[nodiscard]] virtual bool is_lasting(Stream stream) = 0;

  /// The stream that the null handle names on the calling thread.
  [[nodiscard]] virtual Stream null_stream() = 0;

  [[nodiscard]] virtual Stream create_stream(StreamOptions options = {}) = 0;
  /// What the driver made of the options: it clamps priorities to the device's range.
  [[nodiscard]] virtual StreamOptions options_of(Stream stream) = 0;
  virtual void destroy_stream(Stream stream) = 0;
  /// Whether all its work is done. It must not be capturing.
  [[nodiscard]] virtual bool is_idle(Stream stream) = 0;
  [[nodiscard]] virtual bool is_capturing(Stream stream) = 0;

  /// An event that passes when the work queued so far on `stream` is done. If the stream is
  /// capturing, the event is good for nothing but `drop_event`.
  [[nodiscard]] virtual EventHandle record_event(Stream stream) = 0;
  /// The same for a lasting stream, and the event also notes when it passes.
  [[nodiscard]] virtual EventHandle record_timed_event(Stream stream) = 0;
  /// Both are timed, and have passed.
  [[nodiscard]] virtual double seconds_between(EventHandle first, EventHandle second) = 0;
  virtual void drop_event(EventHandle event) noexcept = 0;
  [[nodiscard]] virtual bool has_passed(EventHandle event) = 0;
  /// Later work on `stream` waits for the event, which may be another device's. The host goes on.
  virtual void stream_wait(Stream stream, EventHandle event) = 0;
  virtual void host_wait(EventHandle event) = 0;
  /// Waits for the whole device, as `cudaFree` does. Other threads' launches may wait with it.
  virtual void synchronize() = 0;

  /// Queues a write of `value` to every byte of `range`.
  virtual void fill(Stream stream, Range range, std::uint8_t value) = 0;
  /// Queues a copy. Either end may be on the host, and must stay valid until the copy is done.
  virtual void copy(Stream stream, Address to, Range from) = 0;
  /// Of each range of whole pages, after the work that is queued on `stream`. It waits for that.
  [[nodiscard]] virtual std::vector<Fingerprint> fingerprints(Stream stream,
                                                              std::span<const Range> ranges) = 0;
};

/// Sole owner of a recorded event. The driver must outlive it.
class Event {
 public:
  Event(StreamCalls& driver, EventHandle handle) : driver_(driver), handle_(handle) {}
  Event(const Event&) = delete;
  Event& operator=(const Event&) = delete;
  ~Event() { driver_.drop_event(handle_); }

  [[nodiscard]] EventHandle handle() const { return handle_; }
  [[nodiscard]] bool has_passed() const { return driver_.has_passed(handle_); }
  void host_wait() const { driver_.host_wait(handle_); }

 private:
  StreamCalls& driver_;
  EventHandle handle_;
};

using Events = std::vector<std::shared_ptr<Event>>;

/// An event after the work queued so far on `stream`, or null if the stream is capturing.
inline std::shared_ptr<Event> record_unless_capturing(StreamCalls& driver, Stream stream) {
  if (driver.is_capturing(stream)) return nullptr;
  auto event = std::make_shared<Event>(driver, driver.record_event(stream));
  // Another thread may have begun a capture since the first look.
  return driver.is_capturing(stream) ? nullptr : event;
}

/// Waits on the host for the work queued so far on `stream`.
inline void wait_for(StreamCalls& driver, Stream stream) {
  Event(driver, driver.record_event(stream)).host_wait();
}

}  // namespace torch_pool
