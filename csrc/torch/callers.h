#pragma once

// PyTorch does not say why it calls its allocator. Where that matters, these look at the stack.

#include "base/units.h"

namespace torch_pool {

/// Whether the allocation that this thread is making is one that PyTorch keeps for the whole
/// process, wherever it is first needed: a workspace for cuBLAS, or the state of a random
/// generator.
[[nodiscard]] bool is_process_wide(Bytes size);

/// Whether the caller is PyTorch's `nccl2` backend.
[[nodiscard]] bool is_called_by_nccl2();

/// The blocks that PyTorch keeps for cuBLAS, on every device.
[[nodiscard]] std::vector<Address> cublas_workspaces();

}  // namespace torch_pool
