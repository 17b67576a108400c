#pragma once

#include <mutex>
#include <vector>

#include "pages/page_supply.h"
#include "share/channel.h"

namespace torch_pool {

/// The sender's line to each process that keeps its pages mapped. Safe from any thread.
///
/// A receiver that is too slow is hung up on. It lets go of everything once it runs again.
class Receivers final : public PageHolders {
 public:
  /// Confirms a subscription, or throws `Error`.
  void add(Channel channel);
  void recall(std::span<const PageName> pages) override;
  void wait() override;
  [[nodiscard]] bool may_use(std::span<const PageName> pages) override;
  /// Hangs up on all of them, unless another thread is talking to one.
  void try_clear();

 private:
  struct Line {
    Channel channel;
    std::size_t unanswered = 0;
  };

  /// Runs `talk` on each line, and hangs up on those where it throws.
  template <typename Talk>
  void on_each_line(const Talk& talk);

  /// Waits for the answers that it owes. True if one of them says that pages are in use.
  bool hear(Line& line);

  std::mutex mutex_;
  std::vector<Line> lines_;
  bool has_lost_track_ = false;  ///< A receiver that was hung up on may still have tensors.
};

}  // namespace torch_pool
