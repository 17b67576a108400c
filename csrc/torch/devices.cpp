#include "torch/devices.h"

#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAFunctions.h>

#include "driver/cuda_driver.h"

namespace torch_pool {
namespace {

void warn(const std::string& message) { TORCH_WARN(message); }

void collect_shared() {
  for (const std::string& name : c10::FreeCudaMemoryCallbacksRegistry()->Keys()) {
    c10::FreeCudaMemoryCallbacksRegistry()->Create(name)->Execute();
  }
}

void apply_fraction(Pool& pool, double fraction) {
  pool.set_limit(fraction < 1 ? Quantity{0, fraction}.of(pool.driver().traits().capacity)
                              : kUnlimited);
}

}  // namespace

void Devices::open() {
  const std::scoped_lock lock(mutex_);
  if (is_open()) return;
  const double fraction =
      c10::cuda::CUDACachingAllocator::CUDAAllocatorConfig::per_process_memory_fraction();
  std::vector<std::unique_ptr<Pool>> pools;
  for (int device = 0; device < c10::cuda::device_count_ensure_non_zero(); ++device) {
    pools.push_back(
        std::make_unique<Pool>(open_cuda_device(device), settings_, Hooks{warn, collect_shared}));
    apply_fraction(*pools.back(), fraction);
  }
  fractions_.assign(pools.size(), fraction);
  pools_ = std::move(pools);
  count_.store(pools_.size(), std::memory_order_release);
}

void Devices::open_and_check(int device) {
  open();
  TORCH_CHECK(device >= 0 && static_cast<std::size_t>(device) < pools_.size(),
              "Invalid device argument ", device, ": this process sees ", pools_.size(), " GPU(s)");
}

void Devices::configure(const Settings& settings) {
  const std::scoped_lock lock(mutex_);
  settings_ = settings;
  for (const auto& pool : pools_) pool->configure(settings);
}

double Devices::fraction(int device) {
  open_and_check(device);
  const std::scoped_lock lock(mutex_);
  return fractions_[static_cast<std::size_t>(device)];
}

void Devices::set_fraction(int device, double fraction) {
  TORCH_CHECK(fraction >= 0 && fraction <= 1, "invalid fraction: ", fraction,
              ". Please set within [0, 1].");
  Pool& limited = pool(device);
  const std::scoped_lock lock(mutex_);
  fractions_[static_cast<std::size_t>(device)] = fraction;
  apply_fraction(limited, fraction);
}

}  // namespace torch_pool
