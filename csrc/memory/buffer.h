#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "guard/guard.h"
#include "memory/misuse.h"

namespace torch_pool {

enum class MemoryKind : std::uint8_t { device, host, unified };

/// Memory that goes back where it came from when it is destroyed. Safe from any thread.
class Buffer {
 public:
  /// `owner` keeps the memory valid, and is let go last.
  Buffer(std::shared_ptr<Guard> guard, Range range, MemoryKind kind, Stream stream,
         std::shared_ptr<void> owner = nullptr)
      : guard_(std::move(guard)),
        range_(range),
        kind_(kind),
        stream_(stream),
        owner_(std::move(owner)) {}
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;
  virtual ~Buffer() = default;

  [[nodiscard]] const std::shared_ptr<Guard>& guard() const { return guard_; }
  [[nodiscard]] Driver& driver() const { return guard_->pool().driver(); }
  [[nodiscard]] Range range() const { return range_; }
  [[nodiscard]] MemoryKind kind() const { return kind_; }
  /// The stream that it was allocated for.
  [[nodiscard]] Stream stream() const { return stream_; }

  /// Call before queueing work on `stream`. Device memory's last user may still be running on the
  /// buffer's own stream, so the first call for any other makes that one wait.
  void prepare_for(Stream stream);
  /// As `record_stream`: the memory is not reused until `stream` has finished with it.
  virtual void note_use(Stream /*stream*/) {}

 private:
  std::shared_ptr<Guard> guard_;
  Range range_;
  MemoryKind kind_;
  Stream stream_;
  std::shared_ptr<void> owner_;
  std::mutex mutex_;
  std::vector<Stream> prepared_;
};

/// From the pool that tensors use. `companion` lives until the memory has been freed.
[[nodiscard]] std::shared_ptr<Buffer> allocate_device(const std::shared_ptr<Guard>& guard,
                                                      Bytes size, Stream stream,
                                                      std::shared_ptr<void> companion = nullptr);
/// These two come straight from the driver, so freeing them waits for the device.
[[nodiscard]] std::shared_ptr<Buffer> allocate_pinned(const std::shared_ptr<Guard>& guard,
                                                      Bytes size, PinOptions options,
                                                      Stream stream);
[[nodiscard]] std::shared_ptr<Buffer> allocate_unified(const std::shared_ptr<Guard>& guard,
                                                       Bytes size, Stream stream);

}  // namespace torch_pool
