#include "base/ticker.h"

#include "base/process.h"

namespace torch_pool {

void Ticker::wake() {
  if (getpid() != process_) return;
  const std::scoped_lock lock(state_->mutex);
  if (state_->stopped) return;
  state_->woken = true;
  try {
    if (!state_->thread.joinable()) state_->thread = std::thread([this] { run(); });
  } catch (const std::system_error&) {
    return;  // The process has no threads left. The next call tries again.
  }
  state_->signal.notify_one();
}

void Ticker::stop() {
  if (getpid() != process_) {
    std::ignore = state_.release();
    return;
  }
  std::unique_lock lock(state_->mutex);
  state_->stopped = true;
  state_->signal.notify_one();
  std::thread thread = std::move(state_->thread);
  lock.unlock();
  if (thread.joinable()) thread.join();
}

void Ticker::run() {
  block_signals_on_this_thread();
  State& state = *state_;
  const auto is_signalled = [&] { return state.woken || state.stopped; };
  std::unique_lock lock(state.mutex);
  while (!state.stopped) {
    state.woken = false;
    lock.unlock();
    const std::optional<Seconds> delay = tick_();
    lock.lock();
    if (delay) {
      state.signal.wait_for(lock, *delay, is_signalled);
    } else {
      state.signal.wait(lock, is_signalled);
    }
  }
}

}  // namespace torch_pool
