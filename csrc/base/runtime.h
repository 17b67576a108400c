#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <string>
#include <thread>
#include <utility>

#include "base/errors.h"

namespace torch_pool {

using Seconds = std::chrono::duration<double>;
/// This clock is the same for every process on a machine.
using Instant = std::chrono::steady_clock::time_point;
using Duration = std::chrono::steady_clock::duration;
using TimeSource = std::function<Instant()>;

/// What the native code needs from the language that it runs in. Only `now` is called under a lock.
struct Runtime {
  TimeSource now = Instant::clock::now;
  std::function<void(const std::string&)> warn = [](const std::string&) {};
  std::function<void()> collect_garbage = [] {};
  /// Sleeps, and lets the language's other threads run. It may throw, as for Ctrl-C.
  std::function<void(Seconds)> pause = [](Seconds time) { std::this_thread::sleep_for(time); };
  /// Called before a series of pauses. Its result is kept until the last of them is over.
  std::function<std::shared_ptr<void>()> begin_waiting = [] { return nullptr; };
  /// Runs a step that may wait, and lets the language's other threads run meanwhile.
  std::function<void(const std::function<void()>&)> let_others_run =
      [](const std::function<void()>& step) { step(); };
  /// Runs a step while each of the language's other threads is asleep, and cannot go on with the
  /// program. False, without running it, if one of them stays busy in a call, unless `insists`.
  std::function<bool(const std::function<void()>&, bool insists)> while_others_sleep =
      [](const std::function<void()>& step, bool /*insists*/) { return step(), true; };
  /// Throws the language's own error for a touch of paused memory, which passes through PyTorch.
  std::function<void(const std::string&)> refuse_paused = [](const std::string& message) {
    throw PauseError(message);
  };
  /// A number that the ranks of one distributed job have in common. Zero for any other process.
  std::function<std::uint64_t()> team = [] { return 0; };
};

/// A wait that looks again at short intervals, until its time is up.
class Deadline {
 public:
  Deadline(const Runtime& runtime, Seconds timeout) : runtime_(runtime), timeout_(timeout) {}

  /// Waits a little. False, at once, if the time is up.
  [[nodiscard]] bool wait() {
    const Seconds left = timeout_ - (runtime_.now() - start_);
    if (left <= Seconds::zero()) return false;
    if (!std::exchange(has_waited_, true)) waiting_ = runtime_.begin_waiting();
    runtime_.pause(std::min(left, kInterval));
    return true;
  }

 private:
  static constexpr Seconds kInterval{0.02};

  const Runtime& runtime_;
  Seconds timeout_;
  bool has_waited_ = false;
  std::shared_ptr<void> waiting_;
  Instant start_ = runtime_.now();
};

}  // namespace torch_pool
