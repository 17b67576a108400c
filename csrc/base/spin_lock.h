#pragma once

#include <atomic>
#include <chrono>
#include <mutex>
#include <thread>

namespace torch_pool {

/// A lock for sections that are nearly always short. It costs one atomic operation where
/// `std::mutex` costs two, because unlocking wakes nobody: a waiter spins, then naps.
class SpinLock {
 public:
  void lock() {
    if (held_.exchange(true, std::memory_order_acquire)) [[unlikely]] {
      wait();
    }
  }
  void unlock() { held_.store(false, std::memory_order_release); }

 private:
  static constexpr int kSpins = 64;
  static constexpr int kYields = 128;
  static constexpr std::chrono::microseconds kNap{20};

  [[gnu::noinline]] void wait() {
    for (int tries = 0;
         held_.load(std::memory_order_relaxed) || held_.exchange(true, std::memory_order_acquire);
         tries = std::min(tries + 1, kSpins + kYields)) {
      if (tries < kSpins) {
        relax();
      } else if (tries < kSpins + kYields) {
        std::this_thread::yield();
      } else {
        std::this_thread::sleep_for(kNap);
      }
    }
  }

  static void relax() {
#ifdef __x86_64__
    __builtin_ia32_pause();
#endif
  }

  std::atomic<bool> held_{false};
};

/// Drops a lock for a scope, and takes it again even if the scope throws.
class Unlocked {
 public:
  explicit Unlocked(std::unique_lock<SpinLock>& lock) : lock_(lock) { lock_.unlock(); }
  Unlocked(const Unlocked&) = delete;
  Unlocked& operator=(const Unlocked&) = delete;
  ~Unlocked() { lock_.lock(); }

 private:
  std::unique_lock<SpinLock>& lock_;
};

}  // namespace torch_pool
