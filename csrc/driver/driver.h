#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>

#include "base/descriptor.h"
#include "base/units.h"

namespace torch_pool {

enum class PageHandle : std::uint64_t {};
enum class EventHandle : std::uintptr_t {};

/// What a device offers. Known without creating a context on it.
struct DeviceTraits {
  int ordinal = 0;
  Bytes capacity = 0;
  Bytes granularity = 2 * kMiB;      ///< Pages and their addresses are multiples of this.
  Bytes address_budget = 32 * kTiB;  ///< The most addresses that one pool should reserve.
  bool has_virtual_memory = true;
  bool has_fences = true;
  bool can_export_pages = true;
};

/// The one door to a device. Safe from any thread.
///
/// A call that fails throws `DriverError` and changes nothing. Only the calls that say so wait for
/// queued work; in particular **`unmap` does not**.
class Driver {
 public:
  virtual ~Driver() = default;

  [[nodiscard]] virtual const DeviceTraits& traits() const = 0;
  [[nodiscard]] virtual Bytes free_memory() = 0;
  /// All that this process has on the device, CUDA's own memory too, where that can be known.
  [[nodiscard]] virtual std::optional<Bytes> process_memory() = 0;

  /// Empty when the process has too few addresses left.
  [[nodiscard]] virtual std::optional<Address> reserve_addresses(Bytes size) = 0;
  virtual void free_addresses(Range range) = 0;

  /// Empty when the device is full.
  [[nodiscard]] virtual std::optional<PageHandle> create_page(Bytes size) = 0;
  virtual void release_page(PageHandle page) = 0;
  /// Maps a whole page. A page may be mapped at several addresses.
  virtual void map(Range range, PageHandle page) = 0;
  /// Lets `devices` use one or more adjoining mappings.
  virtual void grant_access(Range range, std::span<const int> devices) = 0;
  /// Removes exactly one mapping.
  virtual void unmap(Range range) = 0;
  [[nodiscard]] virtual Descriptor export_page(PageHandle page) = 0;
  [[nodiscard]] virtual PageHandle import_page(const Descriptor& descriptor, Bytes size) = 0;

  /// Ordinary memory, as from `cudaMalloc`. Empty when the device is full.
  [[nodiscard]] virtual std::optional<Address> allocate_segment(Bytes size) = 0;
  /// Waits for the whole device.
  virtual void free_segment(Address segment) = 0;
  [[nodiscard]] virtual std::string export_segment(Address segment) = 0;
  [[nodiscard]] virtual Address import_segment(const std::string& token) = 0;
  virtual void close_segment(Address imported) = 0;

  /// An event that passes when the work queued so far on `stream` is done.
  [[nodiscard]] virtual EventHandle record_event(Stream stream) = 0;
  /// An event that passes when the work queued so far on every stream is done.
  /// **It destroys any graph capture under way on the device.**
  [[nodiscard]] virtual EventHandle record_fence() = 0;
  virtual void drop_event(EventHandle event) noexcept = 0;
  [[nodiscard]] virtual bool has_passed(EventHandle event) = 0;
  /// Later work on `stream` waits for the event, which may be another device's. The host goes on.
  virtual void stream_wait(Stream stream, EventHandle event) = 0;
  virtual void host_wait(EventHandle event) = 0;
  /// Waits for the whole device. It destroys a capture, as a fence does.
  virtual void synchronize() = 0;

  [[nodiscard]] virtual Stream create_stream() = 0;
  virtual void destroy_stream(Stream stream) = 0;
  [[nodiscard]] virtual bool is_capturing(Stream stream) = 0;

  /// Queues a write of `value` to every byte of `range`.
  virtual void fill(Stream stream, Range range, std::uint8_t value) = 0;
  /// Waits for the whole device, then copies to the host.
  virtual void read(Address from, std::span<std::uint8_t> to) = 0;
};

/// Sole owner of a recorded event. The driver must outlive it.
class Event {
 public:
  Event(Driver& driver, EventHandle handle) : driver_(driver), handle_(handle) {}
  Event(const Event&) = delete;
  Event& operator=(const Event&) = delete;
  ~Event() { driver_.drop_event(handle_); }

  [[nodiscard]] EventHandle handle() const { return handle_; }
  [[nodiscard]] bool has_passed() const { return driver_.has_passed(handle_); }
  void host_wait() const { driver_.host_wait(handle_); }

 private:
  Driver& driver_;
  EventHandle handle_;
};

}  // namespace torch_pool
