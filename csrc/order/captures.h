#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <thread>
#include <vector>

#include "base/spin_lock.h"
#include "driver/stream_calls.h"

namespace torch_pool {

/// The graph captures that PyTorch has announced on one device. Safe from any thread.
///
/// A capture that fails may never say that it has ended, so each one counts as under way until its
/// stream is seen to have stopped capturing.
class Captures {
 public:
  enum class Phase : std::uint8_t {
    announced,  ///< It is about to begin, on the thread that announced it.
    begun,
    over,
  };

  struct Capture {
    Stream stream{};
    bool stream_lasts = false;
    std::thread::id thread;
    std::atomic<Phase> phase;
  };

  explicit Captures(StreamCalls& driver) : driver_(driver) {}

  /// As of the last `refresh`. Makes no driver call.
  [[nodiscard]] bool any() const { return any_; }
  /// How many were ever announced.
  [[nodiscard]] std::uint64_t count() const { return count_; }

  std::shared_ptr<Capture> add(Stream stream, Phase phase);
  /// Notes that a capture has begun, even one that had seemed over. Makes no driver call.
  void confirm(const std::shared_ptr<Capture>& capture);
  /// Forgets the captures that are over. An external stream may be gone, so it is looked at only if
  /// it is `current`, the stream that the caller is using.
  void refresh(std::optional<Stream> current = std::nullopt);

 private:
  StreamCalls& driver_;
  std::atomic<bool> any_{false};
  std::atomic<std::uint64_t> count_{0};
  SpinLock mutex_;
  std::vector<std::shared_ptr<Capture>> captures_;
};

}  // namespace torch_pool
