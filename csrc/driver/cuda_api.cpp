#include "driver/cuda_api.h"

#include <dlfcn.h>

#include <string>

#include "base/errors.h"
#include "base/process.h"

namespace torch_pool {
namespace {

template <typename Function>
void resolve(void* library, const char* symbol, Function& function) {
  function = reinterpret_cast<Function>(dlsym(library, symbol));
  if (function == nullptr) {
    throw DriverError(std::string("the NVIDIA driver lacks ") + symbol + "; update it");
  }
}

CudaApi load() {
  void* library = dlopen("libcuda.so.1", RTLD_NOW);
  if (library == nullptr) {
    throw DriverError(std::string("the NVIDIA driver cannot be loaded: ") + dlerror());
  }
  CudaApi api;
#define TP_QUOTE(symbol) #symbol
#define TP_RESOLVE(name) resolve(library, TP_QUOTE(name), api.name);
  TP_CUDA_CALLS(TP_RESOLVE)
#undef TP_RESOLVE
#undef TP_QUOTE
  watch_for_forks();
  api.check(api.cuInit(0), "cuInit");
  api.check(api.cuDriverGetVersion(&api.version), "cuDriverGetVersion");
  return api;
}

DriverError::Cause cause_of(CUresult result) {
  if (result == CUDA_ERROR_OUT_OF_MEMORY) return DriverError::Cause::out_of_memory;
  // Under WSL2, "not ready" is how the calls for virtual memory fail where `cudaMalloc` works.
  if (result == CUDA_ERROR_NOT_SUPPORTED || result == CUDA_ERROR_NOT_READY) {
    return DriverError::Cause::unsupported;
  }
  return DriverError::Cause::other;
}

}  // namespace

const CudaApi& CudaApi::get() {
  static const CudaApi api = load();
  return api;
}

void CudaApi::check(CUresult result, const char* call) const {
  if (result == CUDA_SUCCESS) return;
  const char* name = nullptr;
  const char* meaning = nullptr;
  cuGetErrorName(result, &name);
  cuGetErrorString(result, &meaning);
  throw DriverError(std::string("CUDA error: ") + (meaning != nullptr ? meaning : "unknown") +
                        " (" + (name != nullptr ? name : std::to_string(result)) + " from " + call +
                        ")",
                    cause_of(result));
}

}  // namespace torch_pool
