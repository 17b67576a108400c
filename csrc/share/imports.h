#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "share/sender.h"

namespace torch_pool {

/// Memory of other processes that is mapped into this one. Safe from any thread.
/// It must outlive the pointers that it returns, and the pools must outlive it.
class Imports {
 public:
  /// `runtime` must outlive this.
  explicit Imports(const ShareRuntime& runtime) : runtime_(runtime) {}

  /// Maps the pages or the segment that a handle names, for the device of `pool`. They stay valid
  /// until the last copy of the pointer goes. Throws `Error` if the sender is gone or has released
  /// the pages.
  [[nodiscard]] std::shared_ptr<void> open(Pool& pool, const std::string& handle);
  /// Ends its threads, for a process that is about to exit.
  void stop();

 private:
  using Key = std::pair<Pool*, std::string>;
  struct Segment {
    Pool* pool = nullptr;
    Address start{};
  };

  [[nodiscard]] std::shared_ptr<void> open_pages(Pool& pool, const ShareHandle& handle);
  /// Connects, unless a connection is open.
  [[nodiscard]] std::shared_ptr<Sender> sender_at(const Key& key);
  void forget_finished_senders();
  [[nodiscard]] std::shared_ptr<void> open_segment(const Key& key);
  void close_segment(const Key& key, Address start);

  const ShareRuntime& runtime_;
  std::mutex mutex_;
  /// One that has hung up stays until its pages are gone, so a socket may have several.
  std::multimap<Key, std::shared_ptr<Sender>> senders_;
  std::map<Key, std::weak_ptr<void>> segments_;
  std::vector<Segment> unclosed_;  ///< Put off by a capture or a failed call.
};

}  // namespace torch_pool
