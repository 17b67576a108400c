#pragma once

namespace torch_pool {

/// From now on, each of PyTorch's operators goes through the gates that are up, and so do those
/// that are defined later.
///
/// Note [Where the gate is]. It is a kernel for the dispatch key `BackendSelect`, which every call
/// has. That comes after autograd, autocast, transforms and subclasses, and just before the
/// device's own kernel. So it sees plain tensors on any thread, and may give the kernel others.
void intercept_operators();

/// Whether the calling thread is in a backward pass.
[[nodiscard]] bool is_in_backward();

}  // namespace torch_pool
