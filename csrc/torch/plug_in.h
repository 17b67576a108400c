#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>

// The pair of functions that `torch.cuda.memory.CUDAPluggableAllocator` loads by name.
extern "C" {
[[gnu::visibility("default")]] void* torch_pool_malloc(std::size_t size, int device,
                                                       cudaStream_t stream);
[[gnu::visibility("default")]] void torch_pool_free(void* pointer, std::size_t size, int device,
                                                    cudaStream_t stream);
}

namespace torch_pool {

/// Whether any block that `torch_pool_malloc` gave out is still live.
[[nodiscard]] bool is_plugged_in();

}  // namespace torch_pool
