#pragma once

#include <memory>

#include "base/errors.h"
#include "base/process.h"
#include "driver/memory_calls.h"

namespace torch_pool {

/// Sole owner of page-locked host memory. Nothing queued may still use it when it goes.
class PinnedBuffer {
 public:
  /// Throws `Exhausted`.
  PinnedBuffer(std::shared_ptr<PinCalls> driver, Bytes size, PinOptions options = {})
      : driver_(std::move(driver)) {
    const std::optional<Address> start = driver_->allocate_pinned(size, options);
    if (!start) throw lack_of_host_memory("pin", size, driver_->host_memory().free);
    range_ = {*start, size};
  }
  PinnedBuffer(const PinnedBuffer&) = delete;
  PinnedBuffer& operator=(const PinnedBuffer&) = delete;
  ~PinnedBuffer() {
    if (!in_forked_child()) driver_->attempt([&] { driver_->free_pinned(range_); });
  }

  [[nodiscard]] Range range() const { return range_; }

  [[nodiscard]] static Exhausted lack_of_host_memory(const std::string& verb, Bytes size,
                                                     Bytes available) {
    return {"The host is out of memory. Tried to " + verb + " " + format_size(size) + ", with " +
                format_size(available) + " available to this process.",
            size};
  }

 private:
  std::shared_ptr<PinCalls> driver_;
  Range range_;
};

}  // namespace torch_pool
