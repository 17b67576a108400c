#pragma once

#include <unistd.h>

#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>

#include "base/runtime.h"

namespace torch_pool {

/// A thread that runs one function for as long as it asks to run again. It starts at the first
/// `wake`, so a job that needs no background work has no thread.
class Ticker {
 public:
  /// Returns the time until its next call, or nothing to sleep until woken. It must not throw.
  using Tick = std::function<std::optional<Seconds>()>;

  explicit Ticker(Tick tick) : tick_(std::move(tick)) {}
  Ticker(const Ticker&) = delete;
  Ticker& operator=(const Ticker&) = delete;
  ~Ticker() { stop(); }

  /// Never throws or blocks for long, so a free may call it.
  void wake();
  /// For good.
  void stop();

 private:
  /// On the heap, because a forked child, which has no such thread, must abandon it untouched.
  struct State {
    std::mutex mutex;
    std::condition_variable signal;
    std::thread thread;
    bool woken = false;
    bool stopped = false;
  };

  void run();

  Tick tick_;
  std::unique_ptr<State> state_ = std::make_unique<State>();
  pid_t process_ = getpid();
};

}  // namespace torch_pool
