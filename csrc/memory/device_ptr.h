#pragma once

#include "memory/buffer.h"

namespace torch_pool {

/// Bytes on the host, and what keeps them valid.
struct HostSpan {
  Range range;
  std::shared_ptr<void> owner;
};

/// Whether a copy is over when its call returns, or only queued.
enum class Completion : std::uint8_t { wait, queue };

/// A place in a buffer, which lives as long as any pointer into it. Safe from any thread.
///
/// A copy that is queued keeps both of its ends alive, unless it is captured into a graph.
class DevicePtr {
 public:
  explicit DevicePtr(std::shared_ptr<Buffer> buffer) : buffer_(std::move(buffer)) {}

  [[nodiscard]] Buffer& buffer() const { return *buffer_; }
  [[nodiscard]] Bytes offset() const { return offset_; }
  /// From here to the end of the buffer.
  [[nodiscard]] Range range() const {
    return {buffer_->range().start + offset_, buffer_->range().size - offset_};
  }
  [[nodiscard]] long shared_count() const;

  /// Throws `OutOfBounds` unless the result lies in the buffer or at its end.
  [[nodiscard]] DevicePtr moved_by(std::int64_t bytes) const;

  void copy_from_host(const HostSpan& from, Stream stream, Completion completion) const;
  void copy_to_host(const HostSpan& to, Stream stream, Completion completion) const;
  /// Queued on `stream`. Between two devices it goes through the host, behind `source_stream`, and
  /// waits.
  void copy_from_device(const DevicePtr& from, Bytes size, Stream stream,
                        Stream source_stream) const;
  /// Keeps the buffer alive until the work now queued on `stream` is done. Unlike `note_use`, it
  /// does not need the stream's handle afterwards.
  void keep_for(Stream stream) const;

 private:
  void require_room(Bytes size, const char* end) const;
  void copy_with_host(Address to, Address from, const HostSpan& host, Stream stream,
                      Completion completion) const;

  std::shared_ptr<Buffer> buffer_;
  Bytes offset_ = 0;
};

}  // namespace torch_pool
