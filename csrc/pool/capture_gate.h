#pragma once

#include <atomic>
#include <cstdint>
#include <mutex>
#include <shared_mutex>

namespace torch_pool {

/// How much a caller needs to fence, query or synchronise.
enum class Need : std::uint8_t {
  optional,   ///< It saves memory.
  essential,  ///< The only other choice is to fail.
};

/// Keeps fences, queries and synchronisation away from a device while a graph is captured on it.
///
/// Its lock is a leaf: pools check their peers' gates without taking their peers' locks.
class CaptureGate {
 public:
  enum class State : std::uint8_t {
    open,
    routed,     ///< Allocations go to a private pool, so a capture is possible.
    capturing,  ///< A capture is under way or about to begin.
  };

  /// No capture begins while a pass is held. An empty pass is a refusal.
  using Pass = std::shared_lock<std::shared_mutex>;

  [[nodiscard]] bool allows(Need need) const {
    const State state = state_;
    return state == State::open || (state == State::routed && need == Need::essential);
  }

  [[nodiscard]] Pass enter(Need need) {
    Pass pass(mutex_);
    if (!allows(need)) pass.unlock();
    return pass;
  }

  void set(State state) {
    if (state == state_) return;
    const std::scoped_lock lock(mutex_);
    state_ = state;
  }

 private:
  std::shared_mutex mutex_;
  std::atomic<State> state_{State::open};
};

}  // namespace torch_pool
