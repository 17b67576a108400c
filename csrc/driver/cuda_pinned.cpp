#include "driver/cuda_pinned.h"

#include <sys/mman.h>

namespace torch_pool {
namespace {

/// Below this, starting threads and reading the host's figures cost what registering would save.
constexpr Bytes kLargeBuffer = 16 * kMiB;
/// `cuMemHostAlloc` packs buffers into pieces of this size, at multiples of only 512 bytes.
constexpr Bytes kPiece = 2 * kMiB;

}  // namespace

static_assert(CU_MEMHOSTALLOC_PORTABLE == CU_MEMHOSTREGISTER_PORTABLE &&
              CU_MEMHOSTALLOC_DEVICEMAP == CU_MEMHOSTREGISTER_DEVICEMAP);

std::optional<Address> CudaPinner::allocate(Bytes size, PinOptions options) {
  const bool is_large = size >= kLargeBuffer;
  // Faulting in more than there is would wake the kernel's killer.
  if (is_large && size > read_host_memory().free) return std::nullopt;
  // Direct reads and writes of files need large buffers to start on a page of the system.
  const bool maps = registers_ && (is_large || (size > kPiece / 2 && size % kPiece != 0));
  unsigned flags = options.portable ? CU_MEMHOSTALLOC_PORTABLE : 0;
  flags |= options.mapped ? CU_MEMHOSTALLOC_DEVICEMAP : 0;
  if (options.write_combined) {
    flags |= CU_MEMHOSTALLOC_WRITECOMBINED;
  } else if (const auto start = maps ? map_and_register(size, flags) : std::nullopt) {
    return start;
  }
  void* start = nullptr;
  const CUresult result = api_.cuMemHostAlloc(&start, size, flags);
  if (result == CUDA_ERROR_OUT_OF_MEMORY) return std::nullopt;
  api_.check(result, "cuMemHostAlloc");
  return from_pointer<Address>(start);
}

std::optional<Address> CudaPinner::map_and_register(Bytes size, unsigned flags) {
  void* start = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) return std::nullopt;
  madvise(start, size, MADV_HUGEPAGE);
  touch_pages({from_pointer<Address>(start), size});
  if (api_.cuMemHostRegister(start, size, flags) != CUDA_SUCCESS) {
    munmap(start, size);
    return std::nullopt;
  }
  const std::scoped_lock lock(mutex_);
  return *registered_.insert(from_pointer<Address>(start)).first;
}

void CudaPinner::free(Range range) {
  void* start = to_pointer(range.start);
  std::unique_lock lock(mutex_);
  const bool is_registered = registered_.contains(range.start);
  lock.unlock();  // Both calls wait for the device.
  if (!is_registered) {
    api_.check(api_.cuMemFreeHost(start), "cuMemFreeHost");
    return;
  }
  api_.check(api_.cuMemHostUnregister(start), "cuMemHostUnregister");
  lock.lock();
  registered_.erase(range.start);
  lock.unlock();
  munmap(start, range.size);
}

}  // namespace torch_pool
