// Calls back from a function in the namespace of PyTorch's nccl2 backend.

namespace c10d::nccl2 {

// NOLINTNEXTLINE(misc-use-internal-linkage): its name must show on the stack.
void attach(void (*look)()) { look(); }

}  // namespace c10d::nccl2

extern "C" void call_from_nccl2(void (*look)()) { c10d::nccl2::attach(look); }
