// A driver older than 12.5 that, like WSL2's, advertises RDMA and then refuses it.

#include <cuda.h>

#include <cstdlib>

// The parameters keep the names that they have in `cuda.h`.
extern "C" {

CUresult cuDriverGetVersion(int* driverVersion) {
  *driverVersion = 12040;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* pi, CUdevice_attribute /*attrib*/, CUdevice /*dev*/) {
  *pi = 1;
  return CUDA_SUCCESS;
}

CUresult cuDeviceTotalMem(size_t* bytes, CUdevice /*dev*/) {
  *bytes = size_t{1} << 30U;
  return CUDA_SUCCESS;
}

CUresult cuMemGetInfo(size_t* free, size_t* total) {
  *free = *total = size_t{1} << 30U;
  return CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle* /*handle*/, size_t /*size*/,
                     const CUmemAllocationProp* prop, unsigned long long /*flags*/) {
  const bool refuses =
      prop->allocFlags.gpuDirectRDMACapable != 0 || std::getenv("REFUSE_ALL_PAGES") != nullptr;
  return refuses ? CUDA_ERROR_NOT_READY : CUDA_SUCCESS;
}

// The linker gives this every other name that torch_pool looks up.
int succeed() { return CUDA_SUCCESS; }
}
