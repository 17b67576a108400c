#pragma once

namespace torch_pool {

/// Puts the pinned pool in the place of PyTorch's host allocator. Later calls change nothing.
void install_pinned_allocator();

/// Chooses whose pinned memory new tensors get: the pool's, or PyTorch's.
void use_pinned_pool(bool chosen);

}  // namespace torch_pool
