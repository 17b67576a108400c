#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <span>
#include <vector>

#include "driver/pinned_buffer.h"
#include "driver/stream_calls.h"

namespace torch_pool {

struct Area;

/// Bytes of a paused space, and where on the host they are kept.
struct Saved {
  Range range;
  Address copy{};
  std::shared_ptr<PinnedBuffer> buffer;
};

/// What a paused space needs in order to resume. Its heap still counts these pages as backed.
struct Stash {
  struct Page {
    Bytes size = 0;
    const Area* area = nullptr;
  };

  using Pages = std::map<Address, Page>;

  Pages pages;               ///< Those that went back to the device.
  Bytes size = 0;            ///< Of those pages.
  std::vector<Saved> saved;  ///< By address.

  /// Queues a copy back of whatever was saved from `range`.
  void copy_back(StreamCalls& driver, Stream stream, Range range) const;
};

/// The pinned memory that pauses copy into. It is kept between them, because pinning is far slower
/// than copying. Not thread-safe.
class StashBuffers {
 public:
  static constexpr Bytes kBufferSize = 64 * kMiB;

  explicit StashBuffers(std::shared_ptr<PinCalls> driver) : driver_(std::move(driver)) {}

  /// Finds room for each list of ranges. Throws `Exhausted` if the host has too little.
  [[nodiscard]] std::vector<std::vector<Saved>> assign(std::span<const std::vector<Range>> lists);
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
