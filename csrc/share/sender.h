#pragma once

#include <atomic>
#include <mutex>
#include <thread>

#include "share/channel.h"
#include "share/handle.h"
#include "share/mirror.h"
#include "share/share_runtime.h"

namespace torch_pool {

/// A process that shares pages with this one, and the thread that hears its recalls. All talk is
/// with its keeper. Safe from any thread.
class Sender {
 public:
  /// Throws `Channel::HungUp` if nothing listens at `socket`.
  Sender(Pool& pool, const ShareRuntime& runtime, const std::string& socket);
  Sender(const Sender&) = delete;
  Sender& operator=(const Sender&) = delete;
  ~Sender() { stop(); }

  /// Maps the pages of a shared block. Throws `Channel::HungUp` if the sender has exited, and
  /// `Error` if it has released them.
  [[nodiscard]] Mirror::View open(const ShareHandle& handle);
  void close(const Mirror::View& view, std::uint64_t serial);

  [[nodiscard]] bool has_hung_up() const { return has_hung_up_; }
  /// Unmaps what should go, after a wait for the device if that is needed. False if some is left.
  bool tidy();
  /// Whether none of its pages is mapped here.
  [[nodiscard]] bool is_empty();
  /// Ends the thread, and leaves the pages as they are.
  void stop();

 private:
  /// Runs a step that sends a note, as a wait if the keeper could hold it up.
  void run_note(const std::function<void()>& step);
  void fetch_and_map(const Mirror::View& view, std::span<const SharedPage> pages);
  void fetch(std::span<const SharedPage> pages);
  void wait_for_device();
  void hear_recalls();

  Pool& pool_;
  const ShareRuntime& runtime_;
  Channel requests_;
  Channel notes_;
  std::atomic<bool> has_hung_up_{false};
  std::atomic<bool> is_stopping_{false};
  std::atomic<int> fetches_{0};
  /// For `requests_` and `mirror_`. It is not held while the device is waited for.
  std::mutex mutex_;
  Mirror mirror_{pool_};
  std::thread thread_;
};

}  // namespace torch_pool
