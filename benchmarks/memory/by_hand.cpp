// `MemoryManager` against CUDA's own allocators, with no Python in between.

#include <cuda_runtime_api.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <array>

#include "../harness/stopwatch.h"
#include "driver/cuda_driver.h"
#include "memory/memory_manager.h"

namespace torch_pool {
namespace {

void require_success(cudaError_t result) {
  if (result != cudaSuccess) throw std::runtime_error(cudaGetErrorString(result));
}

/// Nanoseconds for each call, with 64 blocks of 512 bytes to 16 MiB live. The first pass is
/// untimed.
template <typename Allocate, typename Free>
double time_calls(std::size_t passes, const Allocate& allocate, const Free& free) {
  constexpr std::size_t kBlocks = 64;
  std::array<void*, kBlocks> blocks{};
  Stopwatch watch;
  for (std::size_t pass = 0; pass <= passes; ++pass) {
    if (pass == 1) watch = {};
    for (std::size_t at = 0; at < kBlocks; ++at) blocks.at(at) = allocate(Bytes{512} << (at % 16));
    for (std::size_t at = 0; at < kBlocks; ++at) free(blocks.at((at * 27) % kBlocks));
  }
  return watch.nanoseconds_each(2 * kBlocks * passes);
}

double time_manager() {
  MemoryManager memory(
      std::make_shared<Guard>(open_cuda_device(0), Settings::for_a_job(), Guard::Surroundings{}));
  return time_calls(
      2000, [&](Bytes size) { return to_pointer(memory.allocate(size, Stream{})); },
      [&](void* block) { memory.free(from_pointer<Address>(block)); });
}

double time_async() {
  // Tell CUDA's pool to keep freed memory, as PyTorch does. That is its fastest setting.
  cudaMemPool_t pool = nullptr;
  std::uint64_t threshold = kUnlimited;
  require_success(cudaDeviceGetDefaultMemPool(&pool, 0));
  require_success(cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &threshold));
  const double time = time_calls(
      500,
      [](Bytes size) {
        void* block = nullptr;
        require_success(cudaMallocAsync(&block, size, nullptr));
        return block;
      },
      [](void* block) { require_success(cudaFreeAsync(block, nullptr)); });
  require_success(cudaDeviceSynchronize());
  require_success(cudaMemPoolTrimTo(pool, 0));
  return time;
}

double time_plain() {
  return time_calls(
      10,
      [](Bytes size) {
        void* block = nullptr;
        require_success(cudaMalloc(&block, size));
        return block;
      },
      [](void* block) { require_success(cudaFree(block)); });
}

}  // namespace
}  // namespace torch_pool

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
  module.def("manager", &torch_pool::time_manager);
  module.def("malloc_async", &torch_pool::time_async);
  module.def("malloc", &torch_pool::time_plain);
}
