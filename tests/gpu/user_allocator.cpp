// A user's allocator for `MemPool`. The runtime that PyTorch has loaded supplies the two calls.

#include <cstddef>

extern "C" {

int cudaMalloc(void** pointer, std::size_t size);
int cudaFree(void* pointer);

int segments = 0;
void* latest = nullptr;

void* user_malloc(std::size_t size, int /*device*/, void* /*stream*/) {
  if (cudaMalloc(&latest, size) != 0) return nullptr;
  ++segments;
  return latest;
}

void user_free(void* pointer, std::size_t /*size*/, int /*device*/, void* /*stream*/) {
  --segments;
  cudaFree(pointer);
}
}
