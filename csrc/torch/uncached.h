#pragma once

#include <c10/cuda/CUDAException.h>
#include <c10/util/env.h>

#include <atomic>
#include <mutex>
#include <unordered_set>

namespace torch_pool {

/// PyTorch's debugging mode, in which every tensor is a `cudaMalloc` of its own.
class Uncached {
 public:
  [[nodiscard]] bool is_on() const { return forced_ || chosen_.load(std::memory_order_relaxed); }
  [[nodiscard]] bool is_chosen() const { return chosen_; }
  void choose(bool chosen) { chosen_ = chosen; }

  [[nodiscard]] void* allocate(std::size_t size) {
    void* pointer = nullptr;
    C10_CUDA_CHECK(cudaMalloc(&pointer, size));
    const std::scoped_lock lock(mutex_);
    live_.insert(pointer);
    return pointer;
  }

  [[nodiscard]] bool has(void* pointer) {
    const std::scoped_lock lock(mutex_);
    return live_.contains(pointer);
  }

  /// False if `allocate` did not make the pointer. The mode may have changed since it did.
  bool free(void* pointer) {
    std::unique_lock lock(mutex_);
    if (live_.erase(pointer) == 0) return false;
    lock.unlock();
    C10_CUDA_CHECK_WARN(cudaFree(pointer));
    return true;
  }

 private:
  const bool forced_ = c10::utils::check_env("PYTORCH_NO_CUDA_MEMORY_CACHING") == true;
  std::atomic<bool> chosen_{false};
  std::mutex mutex_;
  std::unordered_set<void*> live_;
};

}  // namespace torch_pool
