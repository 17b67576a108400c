#pragma once

#include <atomic>
#include <chrono>
#include <mutex>
#include <thread>

namespace torch_pool {

/// A lock for sections that are nearly always short. It costs one atomic operation where
/// `std::mutex` costs two, because unlocking wakes nobody: a waiter spins, then naps.
///
/// No driver call is made under one. The tests define `TORCH_POOL_CHECKED`, and the simulated
/// device then holds every call to that rule.
class SpinLock {
 public:
  void lock() {
    if (held_.exchange(true, std::memory_order_acquire)) [[unlikely]] {
      wait();
    }
    if constexpr (kChecked) ++held_by_this_thread_;
  }
  void unlock() {
    if constexpr (kChecked) --held_by_this_thread_;
    held_.store(false, std::memory_order_release);
  }

  /// Always false unless the build is checked.
  [[nodiscard]] static bool any_held_by_this_thread() { return held_by_this_thread_ > 0; }

#ifdef TORCH_POOL_CHECKED
  static constexpr bool kChecked = true;
#else
  static constexpr bool kChecked = false;
#endif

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

  static inline thread_local int held_by_this_thread_ = 0;
  std::atomic<bool> held_{false};
};

/// A copy of `value`, which `mutex` guards.
template <typename Mutex, typename Value>
[[nodiscard]] Value copy_under(Mutex& mutex, const Value& value) {
  const std::scoped_lock lock(mutex);
  return value;
}

}  // namespace torch_pool
