#include "torch/cuda_extras.h"

#include <c10/cuda/CUDAStream.h>

namespace torch_pool {
namespace {

/// PyTorch makes all the streams of a device at once, when the first is asked for, and hands them
/// out in turn. It has no call that lists them, so this spells their numbers as it does.
std::vector<Stream> pytorch_streams(c10::DeviceIndex device) {
  constexpr int kStreamsPerPriority = 32;
  const auto [least, greatest] = c10::cuda::CUDAStream::priority_range();
  const auto stream_at = [&](int priority, int index) {
    const c10::StreamId id = (index << 5) | ((priority + 1) << 1) | 1;
    const c10::Stream named(c10::Stream::UNSAFE, {c10::kCUDA, device}, id);
    return from_pointer<Stream>(c10::cuda::CUDAStream(named).stream());
  };
  std::ignore = c10::cuda::getDefaultCUDAStream(device);  // PyTorch counts its priorities here.
  if (stream_at(least - greatest, kStreamsPerPriority - 1) == Stream{}) return {};
  std::vector<Stream> streams;
  for (int index = 0; index < kStreamsPerPriority; ++index) {
    for (int priority = 0; priority <= least - greatest; ++priority) {
      streams.push_back(stream_at(priority, index));
    }
  }
  return streams;
}

void check_runtime(cudaError_t result, const char* call) {
  if (result == cudaSuccess) return;
  std::ignore = cudaGetLastError();
  throw DriverError(std::string("CUDA error: ") + cudaGetErrorString(result) + " (" +
                    cudaGetErrorName(result) + " from " + call + ")");
}

std::optional<Address> allocate_with_runtime(Bytes size) {
  void* start = nullptr;
  const cudaError_t result = cudaMalloc(&start, size);
  if (result == cudaErrorMemoryAllocation) {
    std::ignore = cudaGetLastError();  // Or the next kernel launch would be blamed for it.
    return std::nullopt;
  }
  check_runtime(result, "cudaMalloc");
  return from_pointer<Address>(start);
}

}  // namespace

CudaExtras extras_for(int device) {
  return {[device] { return pytorch_streams(static_cast<c10::DeviceIndex>(device)); },
          allocate_with_runtime,
          [](Address segment) { check_runtime(cudaFree(to_pointer(segment)), "cudaFree"); }};
}

}  // namespace torch_pool
