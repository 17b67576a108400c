#pragma once

#include <memory>

#include "driver/driver.h"

namespace torch_pool {

/// A real GPU, through its primary context: the one that PyTorch uses. The context is not created
/// until a call needs it. Throws `DriverError` without a driver or without that device.
std::shared_ptr<Driver> open_cuda_device(int ordinal);

/// The newest CUDA release that the installed driver supports: 12050 stands for 12.5.
int cuda_driver_version();

}  // namespace torch_pool
