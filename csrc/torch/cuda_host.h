#pragma once

#include "driver/cuda_driver.h"

namespace torch_pool {

/// What PyTorch adds to a device: its streams, and its `cudaMalloc`.
[[nodiscard]] CudaHost host_for(int device);

/// Whether another library was preloaded to stand in for `cudaMalloc`.
[[nodiscard]] bool cuda_malloc_is_hooked();

}  // namespace torch_pool
