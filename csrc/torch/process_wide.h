#pragma once

#include "base/units.h"

namespace torch_pool {

/// Whether the allocation that this thread is making is one that PyTorch keeps for the whole
/// process, wherever it is first needed: a workspace for cuBLAS, or the state of a random
/// generator. PyTorch does not say so, so this looks at who is calling.
[[nodiscard]] bool is_process_wide(Bytes size);

}  // namespace torch_pool
