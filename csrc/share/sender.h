#pragma once

#include <atomic>
#include <mutex>
#include <thread>

#include "share/handle.h"
#include "share/messages.h"
#include "share/mirror.h"

namespace torch_pool {

/// A process that shares pages with this one, and the thread that hears its recalls. Safe from any
/// thread.
class Sender {
 public:
  /// Throws `Error` if nothing listens at `socket`.
  Sender(Pool& pool, const std::string& socket);
  Sender(const Sender&) = delete;
  Sender& operator=(const Sender&) = delete;
  ~Sender() { stop(); }

  /// Maps the pages of a shared block. Throws `Error` if the sender has exited or has freed it.
  [[nodiscard]] Mirror::View open(const ShareHandle& handle);
  void close(const Mirror::View& view);

  [[nodiscard]] bool has_hung_up() const { return has_hung_up_; }
  /// Unmaps what should go, after a wait for the device if that is needed. False if some is left.
  bool tidy();
  /// Whether none of its pages is mapped here.
  [[nodiscard]] bool is_empty();
  /// Ends the thread, and leaves the pages as they are.
  void stop();

 private:
  /// Some pages of a share, from `offset` on, with the chosen descriptors.
  struct Answer {
    PageReply reply;
    std::vector<Descriptor> descriptors;
  };

  [[nodiscard]] Answer ask(const ShareHandle& handle, Bytes offset, const PageChoice& choice = {});
  [[nodiscard]] std::vector<SharedPage> pages_of(const ShareHandle& handle);
  void import_missing(const ShareHandle& handle, const Mirror::View& view,
                      std::span<const SharedPage> pages);
  void wait_for_device();
  void hear_recalls();

  Pool& pool_;
  Channel requests_;
  Channel recalls_;
  std::atomic<bool> has_hung_up_{false};
  std::atomic<bool> is_stopping_{false};
  std::mutex
      mutex_;  ///< For `requests_` and `mirror_`. It is not held while the device is waited for.
  Mirror mirror_{pool_};
  std::thread thread_;
};

}  // namespace torch_pool
