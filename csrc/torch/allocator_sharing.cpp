// Peer access, and tensors shared between processes.

#include <c10/cuda/CUDAGuard.h>

#include <cstdlib>

#include "torch/allocator.h"

namespace torch_pool {

void Allocator::enablePeerAccess(Device device, Device owner) {
  // This covers plain segments only. Each mapping of a page needs a grant of its own.
  const c10::cuda::CUDAGuard guard(device);
  const cudaError_t result = cudaDeviceEnablePeerAccess(owner, 0);
  if (result == cudaErrorPeerAccessAlreadyEnabled) {
    std::ignore = cudaGetLastError();
  } else {
    C10_CUDA_CHECK(result);
  }
  devices_.pool(owner).grant_to(devices_.pool(device));
}

cudaError_t Allocator::memcpyAsync(void* to, int to_device, const void* from, int from_device,
                                   size_t size, cudaStream_t stream, bool peers) {
  if (peers || to_device == from_device) {
    return cudaMemcpyAsync(to, from, size, cudaMemcpyDeviceToDevice, stream);
  }
  return cudaMemcpyPeerAsync(to, to_device, from, from_device, size, stream);
}

caching::ShareableHandle Allocator::shareIpcHandle(void* pointer) {
  const auto address = from_pointer<Address>(pointer);
  for (const auto& pool : devices_.pools()) {
    if (std::optional<Share> share = pool->exports().share(address)) {
      const auto offset = static_cast<std::ptrdiff_t>(address - share->memory.start);
      return {offset, offers_.offer(pool->exports(), std::move(*share)).encode()};
    }
  }
  TORCH_CHECK(false, "cannot share the tensor at ", pointer,
              ": its memory does not come from torch_pool. Clone it first.");
}

std::shared_ptr<void> Allocator::getIpcDevPtr(std::string handle) {
  if (stock_ != nullptr && !ShareHandle::is_from_torch_pool(handle)) {
    static std::once_flag stock_is_ready;
    std::call_once(stock_is_ready, [&] { stock_->init(c10::cuda::device_count()); });
    return stock_->getIpcDevPtr(std::move(handle));
  }
  static std::once_flag stops_at_exit;
  std::call_once(stops_at_exit, [] { std::atexit([] { get().imports_.stop(); }); });
  return imports_.open(devices_.pool(c10::cuda::current_device()), handle);
}

}  // namespace torch_pool
