#pragma once

#include <mutex>
#include <set>

#include "driver/cuda_api.h"
#include "driver/driver.h"

namespace torch_pool {

/// Page-locks host memory. Safe from any thread, which must have a context current.
///
/// For a large buffer, registering pages that several threads have faulted in is faster than
/// `cuMemHostAlloc`. The mapping is shared, as that call's is: a `fork` would copy every pinned
/// page of a private one, or on an old kernel move the parent's pages away from under the device.
class CudaPinner {
 public:
  /// `registers` says whether kernels can reach registered memory at its host address.
  explicit CudaPinner(bool registers) : registers_(registers) {}

  [[nodiscard]] std::optional<Address> allocate(Bytes size, PinOptions options);
  void free(Range range);

 private:
  [[nodiscard]] std::optional<Address> map_and_register(Bytes size, unsigned flags);

  const CudaApi& api_ = CudaApi::get();
  bool registers_;
  std::mutex mutex_;
  std::set<Address> registered_;
};

}  // namespace torch_pool
