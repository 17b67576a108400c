#pragma once

#include <cuda.h>

namespace torch_pool {

// `cuda.h` turns many of these names into versioned ones, such as `cuMemAlloc_v2`. The members
// and the symbols that fill them both follow it.
#define TP_CUDA_CALLS(X)            \
  X(cuCtxGetCurrent)                \
  X(cuCtxGetDevice)                 \
  X(cuCtxGetFlags)                  \
  X(cuCtxPopCurrent)                \
  X(cuCtxPushCurrent)               \
  X(cuCtxSetCurrent)                \
  X(cuDeviceGet)                    \
  X(cuDeviceGetAttribute)           \
  X(cuDeviceGetPCIBusId)            \
  X(cuDeviceGetUuid_v2)             \
  X(cuDevicePrimaryCtxRetain)       \
  X(cuDevicePrimaryCtxSetFlags)     \
  X(cuDeviceTotalMem)               \
  X(cuDriverGetVersion)             \
  X(cuEventCreate)                  \
  X(cuEventDestroy)                 \
  X(cuEventElapsedTime)             \
  X(cuEventQuery)                   \
  X(cuEventRecord)                  \
  X(cuEventSynchronize)             \
  X(cuGetErrorName)                 \
  X(cuGetErrorString)               \
  X(cuInit)                         \
  X(cuIpcCloseMemHandle)            \
  X(cuIpcGetMemHandle)              \
  X(cuIpcOpenMemHandle)             \
  X(cuLaunchKernel)                 \
  X(cuMemAddressFree)               \
  X(cuMemAddressReserve)            \
  X(cuMemAlloc)                     \
  X(cuMemAllocManaged)              \
  X(cuMemCreate)                    \
  X(cuMemExportToShareableHandle)   \
  X(cuMemFree)                      \
  X(cuMemFreeHost)                  \
  X(cuMemGetAllocationGranularity)  \
  X(cuMemGetInfo)                   \
  X(cuMemHostAlloc)                 \
  X(cuMemHostRegister)              \
  X(cuMemHostUnregister)            \
  X(cuMemImportFromShareableHandle) \
  X(cuMemMap)                       \
  X(cuMemRelease)                   \
  X(cuMemSetAccess)                 \
  X(cuMemUnmap)                     \
  X(cuMemcpyAsync)                  \
  X(cuMemsetD8Async)                \
  X(cuModuleGetFunction)            \
  X(cuModuleLoadData)               \
  X(cuPointerGetAttribute)          \
  X(cuStreamCreateWithPriority)     \
  X(cuStreamDestroy)                \
  X(cuStreamGetCtx)                 \
  X(cuStreamGetFlags)               \
  X(cuStreamGetPriority)            \
  X(cuStreamIsCapturing)            \
  X(cuStreamQuery)                  \
  X(cuStreamSynchronize)            \
  X(cuStreamWaitEvent)              \
  X(cuThreadExchangeStreamCaptureMode)

/// The driver's entry points, found at run time so that nothing links against `libcuda`.
struct CudaApi {
// NOLINTNEXTLINE(bugprone-macro-parentheses): the argument is a member's name.
#define TP_DECLARE(name) decltype(&::name) name = nullptr;
  TP_CUDA_CALLS(TP_DECLARE)
#undef TP_DECLARE

  int version = 0;  ///< 12050 stands for 12.5.

  /// Loads and initialises the driver on first use. Throws `DriverError` where there is none.
  static const CudaApi& get();

  /// Throws `DriverError` unless `result` is success. `call` names what was tried.
  void check(CUresult result, const char* call) const;
};

}  // namespace torch_pool
