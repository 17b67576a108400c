// A driver older than 12.5 that, like WSL2's, advertises RDMA and then refuses access to such a
// page.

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

namespace {
bool last_page_is_for_rdma = false;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle* /*handle*/, size_t /*size*/,
                     const CUmemAllocationProp* prop, unsigned long long /*flags*/) {
  last_page_is_for_rdma = prop->allocFlags.gpuDirectRDMACapable != 0;
  return std::getenv("REFUSE_ALL_PAGES") != nullptr ? CUDA_ERROR_NOT_READY : CUDA_SUCCESS;
}

CUresult cuMemSetAccess(CUdeviceptr /*ptr*/, size_t size, const CUmemAccessDesc* /*desc*/,
                        size_t /*count*/) {
  constexpr size_t kMostResident = size_t{64} << 20U;
  if (last_page_is_for_rdma) return CUDA_ERROR_UNKNOWN;
  return size > kMostResident ? CUDA_ERROR_NOT_READY : CUDA_SUCCESS;
}

CUresult cuMemAddressReserve(CUdeviceptr* ptr, size_t size, size_t /*alignment*/,
                             CUdeviceptr /*addr*/, unsigned long long /*flags*/) {
  static CUdeviceptr next = CUdeviceptr{1} << 40U;
  *ptr = next;
  next += size;
  return CUDA_SUCCESS;
}

// The linker gives this every other name that torch_pool looks up.
int succeed() { return CUDA_SUCCESS; }
}
