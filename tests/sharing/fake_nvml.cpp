// A management library with two GPUs. The first is the simulated device, with 200 MiB in use.

#include <cstdint>
#include <cstdio>

// NOLINTBEGIN(readability-identifier-naming): these are the library's names.
extern "C" {

int nvmlInit_v2() { return 0; }

int nvmlDeviceGetCount_v2(unsigned* count) {
  *count = 2;
  return 0;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, std::uintptr_t* device) {
  *device = index + 1;
  return 0;
}

int nvmlDeviceGetUUID(std::uintptr_t device, char* text, unsigned size) {
  std::snprintf(text, size, "GPU-%s", device == 1 ? "simulated-268435456" : "unused");
  return 0;
}

int nvmlDeviceGetName(std::uintptr_t /*device*/, char* text, unsigned size) {
  std::snprintf(text, size, "Fake GPU");
  return 0;
}

int nvmlDeviceGetMemoryInfo(std::uintptr_t /*device*/, unsigned long long* total_free_used) {
  total_free_used[0] = 256 << 20;
  total_free_used[2] = 200 << 20;
  return 0;
}
}
// NOLINTEND(readability-identifier-naming)
