#pragma once

#include "driver/cuda_driver.h"

namespace torch_pool {

/// What PyTorch adds to a device: its streams, and its `cudaMalloc`.
[[nodiscard]] CudaExtras extras_for(int device);

}  // namespace torch_pool
