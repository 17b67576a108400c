// Taking the place of PyTorch's allocator.

#include <c10/cuda/CUDAGuard.h>

#include "torch/allocator.h"
#include "torch/pinned.h"

namespace torch_pool {

void Allocator::note_stock() {
  // PyTorch checks a `backend:` option against whichever allocator is in place when it first reads
  // its options, so that has to happen before the swap.
  std::ignore = allocator_options();
  if (caching::get()->name() == "native") stock_ = caching::get();
}

void Allocator::take_over() {
  caching::CUDAAllocator& stock = *caching::get();
  Predecessor::prepare(stock);
  devices_.open();
  predecessor_ = new Predecessor(stock, devices_);
  uncached_.choose(!stock.isEnabled());
  std::vector<Device> started;
  for (const Pool* pool : devices_.pools()) {
    if (c10::cuda::hasPrimaryContext(device_of(*pool))) started.push_back(device_of(*pool));
  }
  for (const Device device : started) {
    const c10::cuda::CUDAGuard guard(device);
    if (const double fraction = stock.getMemoryFraction(device); fraction < 1) {
      setMemoryFraction(fraction, device);
    }
    // PyTorch asks for access to a peer only once, and may have done so already.
    for (const Device owner : started) {
      int can_access = 0;
      if (owner != device) C10_CUDA_CHECK(cudaDeviceCanAccessPeer(&can_access, device, owner));
      if (can_access != 0) enablePeerAccess(device, owner);
    }
  }
  caching::allocator = this;
}

void Allocator::finish_install() {
  // `torch.accelerator` looks in a second registry, where later releases put theirs at priority 1.
  c10::SetAllocator(c10::kCUDA, this, 2);
  install_pinned_allocator();
  libraries_.start();
}

void Allocator::adopt(c10::StorageImpl& storage) {
  if (predecessor() == nullptr || storage.allocator() != stock_) return;
  storage.set_allocator(this);
  std::ignore = storage._mutable_data_ptr_no_checks().compare_exchange_deleter(
      stock_->raw_deleter(), raw_deleter());
}

bool Allocator::release_inherited() {
  return predecessor() != nullptr && predecessor()->empty_cache();
}

}  // namespace torch_pool
