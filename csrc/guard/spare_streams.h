#pragma once

#include <map>
#include <memory>
#include <mutex>

#include "base/errors.h"
#include "driver/driver.h"

namespace torch_pool {

/// Streams that their users have destroyed. Safe from any thread.
///
/// They are used again and never given back to the driver. Tensors, allocators and other libraries
/// remember a stream by its handle, and would crash on one that is gone.
class SpareStreams {
 public:
  explicit SpareStreams(Driver& driver) : driver_(driver) {}

  /// A stream with no work queued.
  [[nodiscard]] Stream take(StreamOptions options) {
    const std::scoped_lock lock(mutex_);
    for (auto [at, end] = spare_.equal_range(options); at != end; ++at) {
      const Stream stream = at->second;
      if (driver_.is_capturing(stream) || !driver_.is_idle(stream)) continue;
      spare_.erase(at);
      return stream;
    }
    return driver_.create_stream(options);
  }

  /// `options` are those that it was taken with.
  void give_back(Stream stream, StreamOptions options) {
    const std::scoped_lock lock(mutex_);
    spare_.emplace(options, stream);
  }

 private:
  Driver& driver_;
  std::mutex mutex_;
  std::multimap<StreamOptions, Stream> spare_;
};

}  // namespace torch_pool
