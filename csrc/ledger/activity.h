#pragma once

#include <chrono>
#include <cstdint>
#include <mutex>

#include "base/spin_lock.h"

namespace torch_pool {

/// What the pool has asked of the driver, and how often it had to wait or give up.
struct Activity {
  std::uint64_t pages_created = 0;
  std::uint64_t pages_mapped = 0;
  std::uint64_t pages_unmapped = 0;
  std::uint64_t pages_released = 0;
  std::uint64_t pages_moved = 0;
  std::uint64_t bytes_spilled = 0;   ///< The host pages under new blocks, summed over all of them.
  std::uint64_t loans_repeated = 0;  ///< Moves that took no driver call.
  std::uint64_t access_grants = 0;
  std::uint64_t address_calls = 0;
  std::uint64_t segments_allocated = 0;
  std::uint64_t segments_freed = 0;
  std::uint64_t fences = 0;
  std::uint64_t stream_waits = 0;
  std::uint64_t host_waits = 0;
  std::uint64_t trims = 0;
  std::uint64_t retries = 0;  ///< Requests that had to wait for the device and empty the cache.
  std::uint64_t failures = 0;
  std::uint64_t driver_nanoseconds = 0;  ///< In calls that get, map or give back memory.
  std::uint64_t move_nanoseconds = 0;    ///< The part of that which went into moves.

  /// Calls that get, map or give back memory or addresses, and fences.
  [[nodiscard]] std::uint64_t driver_calls() const {
    return pages_created + pages_mapped + pages_unmapped + pages_released + access_grants +
           address_calls + segments_allocated + segments_freed + fences;
  }
};

/// Counts a pool's activity. Safe from any thread, because driver calls run without the pool's
/// lock.
class ActivityLog {
 public:
  /// Counts its own life as time in the driver.
  class Timer {
   public:
    /// `moving` is the share of that time which goes into moves.
    explicit Timer(ActivityLog& log, double moving = 0) : log_(log), moving_(moving) {}
    Timer(const Timer&) = delete;
    Timer& operator=(const Timer&) = delete;
    ~Timer() {
      const std::chrono::duration<double, std::nano> time =
          std::chrono::steady_clock::now() - start_;
      log_.count(&Activity::driver_nanoseconds, static_cast<std::uint64_t>(time.count()));
      log_.count(&Activity::move_nanoseconds, static_cast<std::uint64_t>(time.count() * moving_));
    }

   private:
    ActivityLog& log_;
    double moving_;
    std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
  };

  void count(std::uint64_t Activity::* what, std::uint64_t times = 1) {
    const std::scoped_lock lock(mutex_);
    activity_.*what += times;
  }
  [[nodiscard]] Activity read() const {
    const std::scoped_lock lock(mutex_);
    return activity_;
  }
  void reset() {
    const std::scoped_lock lock(mutex_);
    activity_ = {};
  }

 private:
  mutable SpinLock mutex_;
  Activity activity_;
};

}  // namespace torch_pool
