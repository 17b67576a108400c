#include "torch/plug_in.h"

#include "base/process.h"
#include "torch/allocator.h"

namespace torch_pool {
namespace {

std::atomic<std::size_t> plugged_in_blocks{0};

}  // namespace

bool is_plugged_in() { return plugged_in_blocks > 0; }

}  // namespace torch_pool

void* torch_pool_malloc(std::size_t size, int device, cudaStream_t stream) {
  using namespace torch_pool;
  if (size == 0) return nullptr;
  Devices& devices = Allocator::get().devices();
  try {
    const Request request{size, {devices.stream_named(device, stream)}};
    const Address start = devices.pool(device).allocate(request).block.start;
    ++plugged_in_blocks;
    return to_pointer(start);
  } catch (const OutOfMemory& error) {
    // For a `MemPool`, the stock allocator then empties its cache and tries again. But PyTorch
    // would make a tensor of a null pointer from the current allocator.
    if (caching::get()->name() == "native") return nullptr;
    Allocator::get().raise(error);
  }
}

void torch_pool_free(void* pointer, std::size_t /*size*/, int device, cudaStream_t /*stream*/) {
  using namespace torch_pool;
  if (pointer == nullptr || in_forked_child()) return;
  if (Allocator::get().devices().pool(device).free(from_pointer<Address>(pointer))) {
    --plugged_in_blocks;
  }
}
