#pragma once

#include <c10/core/StorageImpl.h>

#include "offload/call.h"

namespace torch_pool {

/// Where a storage's memory starts. Unlike `data_ptr()`, it leaves the mark on and never throws.
inline Address address_in(c10::StorageImpl& storage) {
  return from_pointer<Address>(storage._mutable_data_ptr_no_checks().get());
}

/// Puts a mark on a storage. Null if the storage does not own its memory alone, or has a mark of
/// PyTorch's. Memory that it is moved to is freed by `deleter`. See Note [Marks].
[[nodiscard]] std::unique_ptr<Holder> hold_storage(c10::StorageImpl& storage,
                                                   c10::DeleterFnPtr deleter);

}  // namespace torch_pool
