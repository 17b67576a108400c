#pragma once

#include <functional>
#include <memory>

#include "driver/driver.h"

namespace torch_pool {

/// What the library around the pool adds to a device. Each part may be left empty.
struct CudaExtras {
  /// Its streams that are never destroyed, besides the default one: none yet, or all there will be.
  std::function<std::vector<Stream>()> lasting_streams{};
  /// Its `cudaMalloc` and `cudaFree`, which other libraries may have hooked.
  std::function<std::optional<Address>(Bytes)> allocate_segment{};
  std::function<void(Address)> free_segment{};
};

/// A real GPU, through its primary context: the one that PyTorch uses. The context is not created
/// until a call needs it. Throws `DriverError` without a driver or without that device.
std::shared_ptr<Driver> open_cuda_device(int ordinal, CudaExtras library = {});

/// The newest CUDA release that the installed driver supports: 12050 stands for 12.5.
int cuda_driver_version();

}  // namespace torch_pool
