#pragma once

#include <atomic>
#include <mutex>
#include <set>

#include "pool/exports.h"
#include "share/keeper_process.h"
#include "share/share_runtime.h"

namespace torch_pool {

/// The sender's side of the process that deals with receivers for it. Safe from any thread.
///
/// A sender never talks to a receiver, so neither can hold the other up by being stopped. Unlike
/// `pidfd_getfd`, this needs no privilege that a container might lack.
class Keeper final : public Receivers {
 public:
  /// Starts the process, which is a wait. `runtime` must outlive this.
  explicit Keeper(const ShareRuntime& runtime)
      : runtime_(runtime), process_(start_keeper(runtime.keeper_command)) {}

  [[nodiscard]] const std::string& socket() const { return process_.socket; }
  [[nodiscard]] bool has_exited() const { return process_.channel.has_hung_up(); }
  /// Leaves the pages with the process, unless it has them. Throws `Error`.
  void keep(Exports& exports, std::span<const SharedPage> pages);
  /// Ends the process, as this one's exit does.
  void dismiss() const { process_.channel.hang_up(); }

  void recall(std::span<const PageName> pages) override;
  void wait() override;
  [[nodiscard]] std::vector<SentShare> done_with(std::span<const SentShare> shares) override;

 private:
  [[nodiscard]] std::vector<SharedPage> not_kept(std::span<const SharedPage> pages);
  void hand_over(Exports& exports, std::span<const SharedPage> pages);
  /// Sends as much of `released_` as needs no wait. True if that was all.
  bool send_released();
  [[nodiscard]] Channel::Words ask(const Channel::Words& question);

  const ShareRuntime& runtime_;
  KeeperProcess process_;
  std::atomic<std::uint64_t> recalls_{0};
  std::atomic<std::uint64_t> waited_for_{0};
  std::mutex asking_;  ///< Held from a question until its answer.
  std::mutex mutex_;   ///< For the members below. It is never held during a wait.
  std::set<PageName> kept_;
  std::vector<PageName> released_;
};

}  // namespace torch_pool
