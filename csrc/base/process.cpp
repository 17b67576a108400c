#include "base/process.h"

#include <pthread.h>
#include <sys/resource.h>
#include <unistd.h>

#include <csignal>
#include <fstream>

namespace torch_pool {

void watch_for_forks() {
  [[maybe_unused]] static const int registered =
      pthread_atfork(nullptr, nullptr, [] { detail::forked.store(true); });
}

void block_signals_on_this_thread() {
  sigset_t all{};
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, nullptr);
}

Bytes addresses_left_to_process() {
  rlimit limit{};
  if (getrlimit(RLIMIT_AS, &limit) != 0 || limit.rlim_cur == RLIM_INFINITY) return kUnlimited;
  Bytes pages = 0;
  std::ifstream("/proc/self/statm") >> pages;
  return surplus(limit.rlim_cur, pages * static_cast<Bytes>(getpagesize()));
}

}  // namespace torch_pool
