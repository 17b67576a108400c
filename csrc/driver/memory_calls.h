#pragma once

#include <optional>
#include <span>
#include <string>

#include "base/descriptor.h"
#include "base/host_memory.h"
#include "driver/device.h"

namespace torch_pool {

enum class PageHandle : std::uint64_t {};

/// Where the bytes of a page are.
enum class Place : std::uint8_t { device, host };

struct PinOptions {
  bool portable = true;  ///< Pinned for every device.
  bool mapped = true;    ///< Kernels may use it.
  bool write_combined = false;
};

/// How much memory there is. These figures are hints: more or less may be had.
class GaugeCalls : public virtual Device {
 public:
  [[nodiscard]] virtual Bytes free_memory() = 0;
  /// The same from the system, where that can be known. It creates no context.
  [[nodiscard]] virtual std::optional<Bytes> free_memory_from_outside() = 0;
  /// All that this process has on the device, CUDA's own memory too, where that can be known.
  [[nodiscard]] virtual std::optional<Bytes> process_memory() = 0;
  [[nodiscard]] virtual HostMemory host_memory() = 0;
};

/// Virtual memory: addresses, physical pages, and the mappings between them.
class PageCalls : public virtual GaugeCalls {
 public:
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
  /// Removes exactly one mapping. **It does not wait for queued work.**
  virtual void unmap(Range range) = 0;
  [[nodiscard]] virtual Descriptor export_page(PageHandle page) = 0;
  [[nodiscard]] virtual PageHandle import_page(const Descriptor& descriptor, Bytes size) = 0;
};

/// Ordinary memory, as from `cudaMalloc`.
class SegmentCalls : public virtual GaugeCalls {
 public:
  /// Empty when the device is full.
  [[nodiscard]] virtual std::optional<Address> allocate_segment(Bytes size) = 0;
  /// Managed memory, for the host and the device. `free_segment` frees it.
  [[nodiscard]] virtual std::optional<Address> allocate_unified(Bytes size) = 0;
  /// Waits for the whole device.
  virtual void free_segment(Address segment) = 0;
  [[nodiscard]] virtual std::string export_segment(Address segment) = 0;
  [[nodiscard]] virtual Address import_segment(const std::string& token) = 0;
  virtual void close_segment(Address imported) = 0;
};

/// Page-locked host memory.
class PinCalls : public virtual GaugeCalls {
 public:
  /// Empty when the host is full.
  [[nodiscard]] virtual std::optional<Address> allocate_pinned(Bytes size, PinOptions options) = 0;
  /// Waits for the whole device.
  virtual void free_pinned(Range range) = 0;
  [[nodiscard]] virtual bool is_pinned(Address address) = 0;
};

}  // namespace torch_pool
