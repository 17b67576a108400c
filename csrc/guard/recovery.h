#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <vector>

#include "base/runtime.h"
#include "pool/pool.h"

namespace torch_pool {

/// A user's function that lets go of memory.
struct OomHook {
  std::function<void()> run;
  int priority = 0;     ///< The highest runs first.
  Bytes estimated = 0;  ///< Among equals, the one that promises most runs first.
  Bytes overhead = 0;   ///< What it must be able to allocate, or it is skipped.
};

/// What happens between the pool giving up and the error: the hooks, then the policy.
/// Safe from any thread.
class Recovery {
 public:
  explicit Recovery(const Runtime& runtime) : runtime_(runtime) {}

  void add(std::shared_ptr<const OomHook> hook);
  /// The caller must own a reference, so that the hook is not destroyed under the lock.
  void remove(const OomHook& hook);

  /// The remedies for one request, one for each call.
  [[nodiscard]] Remedy begin(Pool& pool);

  [[nodiscard]] std::uint64_t hooks_run() const { return hooks_run_; }

 private:
  class Attempt;

  const Runtime& runtime_;
  std::mutex mutex_;
  std::vector<std::shared_ptr<const OomHook>> hooks_;  ///< In the order in which they run.
  std::atomic<std::uint64_t> hooks_run_{0};
  std::atomic<bool> warned_of_garbage_{false};
};

}  // namespace torch_pool
