#include "share/fork_barrier.h"

#include <pthread.h>

namespace torch_pool {

std::unique_lock<std::mutex> hold_off_forks() {
  static std::mutex barrier;
  [[maybe_unused]] static const int registered =
      pthread_atfork([] { barrier.lock(); }, [] { barrier.unlock(); }, [] { barrier.unlock(); });
  return std::unique_lock(barrier);
}

}  // namespace torch_pool
