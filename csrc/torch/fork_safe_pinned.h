#pragma once

namespace torch_pool {

/// Wraps PyTorch's allocator of pinned host memory so that a free in a forked child does nothing.
/// Left alone, it would record a CUDA event there and abort. Later calls change nothing.
void make_pinned_memory_fork_safe();

}  // namespace torch_pool
