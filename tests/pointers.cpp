// Takes the pointers of tensors as an extension does, where Python cannot see it.

#include <c10/core/TensorImpl.h>

extern "C" void* mutable_pointer(c10::TensorImpl* tensor) { return tensor->mutable_data(); }

extern "C" const void* const_pointer(const c10::TensorImpl* tensor) { return tensor->data(); }
