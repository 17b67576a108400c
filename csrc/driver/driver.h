#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>

#include "base/descriptor.h"
#include "base/host_memory.h"
#include "base/units.h"

namespace torch_pool {

enum class PageHandle : std::uint64_t {};
enum class EventHandle : std::uintptr_t {};

/// Where the bytes of a page are.
enum class Place : std::uint8_t { device, host };

/// How a host thread waits for the device. The values are CUDA's.
enum class Schedule : std::uint8_t { automatic = 0, spin = 1, yield = 2, blocking_sync = 4 };

struct StreamOptions {
  int priority = 0;          ///< Lower runs first.
  bool non_blocking = true;  ///< Whether it is free of the default stream's order.

  auto operator<=>(const StreamOptions&) const = default;
};

struct PinOptions {
  bool portable = true;  ///< Pinned for every device.
  bool mapped = true;    ///< Kernels may use it.
  bool write_combined = false;
};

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
  [[nodiscard]] virtual HostMemory host_memory() = 0;

  /// The handle of the device's primary context, which is never released.
  [[nodiscard]] virtual std::uintptr_t context_handle() = 0;
  /// Makes that context the calling thread's, until `pop_context`.
  virtual void push_context() = 0;
  virtual void pop_context() = 0;
  [[nodiscard]] virtual Schedule schedule() = 0;
  virtual void set_schedule(Schedule schedule) = 0;

  /// Empty when the process has too few addresses left.
  [[nodiscard]] virtual std::optional<Address> reserve_addresses(Bytes size) = 0;
  virtual void free_addresses(Range range) = 0;

  /// Empty when the device is full.
  [[nodiscard]] virtual std::optional<PageHandle> create_page(Bytes size) = 0;
  /// A page of host memory, which maps like any other. Empty when the host is full.
  [[nodiscard]] virtual std::optional<PageHandle> create_host_page(Bytes size) = 0;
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

  /// Page-locked host memory. Empty when the host is full.
  [[nodiscard]] virtual std::optional<Address> allocate_pinned(Bytes size, PinOptions options) = 0;
  /// It may wait for the whole device.
  virtual void free_pinned(Range range) = 0;
  [[nodiscard]] virtual bool is_pinned(Address address) = 0;
  /// Managed memory, for the host and the device. `free_segment` frees it.
  [[nodiscard]] virtual std::optional<Address> allocate_unified(Bytes size) = 0;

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

  [[nodiscard]] virtual Stream create_stream(StreamOptions options = {}) = 0;
  /// What the driver made of the options: it clamps priorities to the device's range.
  [[nodiscard]] virtual StreamOptions options_of(Stream stream) = 0;
  virtual void destroy_stream(Stream stream) = 0;
  /// Whether all its work is done. It must not be capturing.
  [[nodiscard]] virtual bool is_idle(Stream stream) = 0;
  [[nodiscard]] virtual bool is_capturing(Stream stream) = 0;

  /// Queues a write of `value` to every byte of `range`.
  virtual void fill(Stream stream, Range range, std::uint8_t value) = 0;
  /// Queues a copy. Either end may be on the host, and must stay valid until the copy is done.
  virtual void copy(Stream stream, Address to, Range from) = 0;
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

/// Waits on the host for the work queued so far on `stream`.
inline void wait_for(Driver& driver, Stream stream) {
  Event(driver, driver.record_event(stream)).host_wait();
}

}  // namespace torch_pool
