#pragma once

#include <atomic>
#include <memory>
#include <span>
#include <vector>

#include "driver/pinned_buffer.h"
#include "driver/stream_calls.h"
#include "host/host_cache.h"

namespace torch_pool {

/// Bytes of a block, and where on the host a copy of them is.
struct HostCopy {
  Range range;
  Address start{};
  Page* page = nullptr;  ///< The host page that it fills, which can be mapped at `range`.
  std::shared_ptr<PinnedBuffer> buffer{};  ///< Or else the pinned memory that it lies in.
};

/// Queues a copy back of whatever `copies`, which are by address, hold of `range`.
void copy_back(StreamCalls& driver, Stream stream, std::span<const HostCopy> copies, Range range);

/// The pinned memory that pauses copy into where there are no host pages. It is kept between them,
/// because pinning is far slower than copying. Not thread-safe.
class PinnedCopies {
 public:
  static constexpr Bytes kBufferSize = 64 * kMiB;

  explicit PinnedCopies(std::shared_ptr<PinCalls> driver) : driver_(std::move(driver)) {}

  /// Finds room for each list of ranges. Throws `Exhausted` if the host has too little.
  [[nodiscard]] std::vector<std::vector<HostCopy>> assign(
      std::span<const std::vector<Range>> lists);
  /// Unpins the buffers that hold nothing.
  void release_unused();
  /// Safe from any thread.
  [[nodiscard]] Bytes size() const { return size_; }

 private:
  [[nodiscard]] std::vector<std::shared_ptr<PinnedBuffer>> unused_buffers_for(Bytes size);

  std::shared_ptr<PinCalls> driver_;
  std::vector<std::shared_ptr<PinnedBuffer>> buffers_;
  std::atomic<Bytes> size_{0};
};

}  // namespace torch_pool
