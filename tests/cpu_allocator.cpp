// Lets a test give CPU tensors their memory, so that real models run on a simulated device.

#include <Python.h>
#include <c10/core/CPUAllocator.h>

namespace {

using Allocate = void* (*)(std::size_t);
using Free = void (*)(void*);

Allocate allocate_in_python = nullptr;
Free free_in_python = nullptr;

/// A tensor may be freed while an exception is on its way, which Python code must not see.
void free_memory(void* pointer) {
  if (pointer == nullptr || Py_IsInitialized() == 0) return;
  const PyGILState_STATE state = PyGILState_Ensure();
  PyObject* type = nullptr;
  PyObject* value = nullptr;
  PyObject* traceback = nullptr;
  PyErr_Fetch(&type, &value, &traceback);
  free_in_python(pointer);
  PyErr_Restore(type, value, traceback);
  PyGILState_Release(state);
}

class Allocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(std::size_t size) override {
    if (allocate_in_python == nullptr || size == 0) {
      return c10::GetDefaultCPUAllocator()->allocate(size);
    }
    void* pointer = allocate_in_python(size);
    TORCH_CHECK_WITH(OutOfMemoryError, pointer != nullptr, "the simulated device is out of memory");
    return {pointer, pointer, free_memory, c10::Device(c10::kCPU)};
  }

  [[nodiscard]] c10::DeleterFnPtr raw_deleter() const override { return free_memory; }

  void copy_data(void* to, const void* from, std::size_t size) const override {
    default_copy_data(to, from, size);
  }
};

}  // namespace

/// With a null `allocate`, new tensors get ordinary memory again.
extern "C" void route(Allocate allocate, Free free) {
  static Allocator allocator;
  allocate_in_python = allocate;
  free_in_python = free;
  c10::SetCPUAllocator(allocate != nullptr ? &allocator : c10::GetDefaultCPUAllocator(), 1);
}
