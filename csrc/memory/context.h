#pragma once

#include "memory/buffer.h"

namespace torch_pool {

/// A stream that is its user's until it is destroyed. Safe from any thread.
class OwnedStream {
 public:
  OwnedStream(std::shared_ptr<Guard> guard, StreamOptions options);
  OwnedStream(const OwnedStream&) = delete;
  OwnedStream& operator=(const OwnedStream&) = delete;
  ~OwnedStream() { destroy(); }

  /// These throw `UseAfterClose` once it is destroyed.
  [[nodiscard]] Stream handle() const;
  [[nodiscard]] StreamOptions options() const;
  void synchronize() const;

  [[nodiscard]] bool is_destroyed() const { return destroyed_; }
  /// Work that is queued still runs, and frees that wait for it still finish.
  void destroy();

 private:
  std::shared_ptr<Guard> guard_;
  StreamOptions asked_for_;
  Stream stream_;
  std::atomic<bool> destroyed_{false};
};

/// A user's hold on a device's primary context. Safe from any thread.
///
/// The context itself is PyTorch's too, so closing ends only this object and its streams.
class Context {
 public:
  /// With no `schedule`, the context keeps the one that it has.
  Context(std::shared_ptr<Guard> guard, std::optional<Schedule> schedule);

  /// These throw `UseAfterClose` once it is closed.
  [[nodiscard]] const std::shared_ptr<Guard>& guard() const;
  [[nodiscard]] Driver& driver() const { return guard()->pool().driver(); }
  [[nodiscard]] std::shared_ptr<OwnedStream> create_stream(StreamOptions options);
  void synchronize() const;

  /// Undoes a `push_context`, even after `close`.
  void pop() const { guard_->pool().driver().pop_context(); }
  [[nodiscard]] bool is_closed() const { return closed_; }
  void close();

 private:
  std::shared_ptr<Guard> guard_;
  std::atomic<bool> closed_{false};
  std::mutex mutex_;
  std::vector<std::shared_ptr<OwnedStream>> streams_;
};

}  // namespace torch_pool
