#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "pool/pool.h"

namespace torch_pool {

/// The pool of every GPU in this process. Safe from any thread.
class Devices {
 public:
  /// Makes the pools if they do not exist. That initialises the driver, but creates no context.
  void open();
  [[nodiscard]] bool is_open() const { return count_.load(std::memory_order_acquire) > 0; }

  /// Throws for a device that does not exist.
  [[nodiscard]] Pool& pool(int device) {
    if (static_cast<std::size_t>(device) >= count_.load(std::memory_order_acquire)) [[unlikely]] {
      open_and_check(device);
    }
    return *pools_[static_cast<std::size_t>(device)];
  }

  /// Empty until they are opened.
  [[nodiscard]] std::span<const std::unique_ptr<Pool>> pools() const {
    const std::size_t count = count_.load(std::memory_order_acquire);
    return {count > 0 ? pools_.data() : nullptr, count};
  }

  void configure(const Settings& settings);
  [[nodiscard]] double fraction(int device);
  void set_fraction(int device, double fraction);

 private:
  void open_and_check(int device);

  std::atomic<std::size_t> count_{0};
  std::vector<std::unique_ptr<Pool>> pools_;
  std::mutex mutex_;
  std::vector<double> fractions_;
  Settings settings_;
};

}  // namespace torch_pool
