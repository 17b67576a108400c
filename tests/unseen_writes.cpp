// An extension that writes through a tensor's pointer, where neither Python nor the dispatcher can
// see it. It has an operator with one kernel for every device too.

#include <dlfcn.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/library.h>

#include <cstring>

namespace {

/// On a GPU, it uses the default stream.
void write_byte(const at::Tensor& tensor, std::int64_t offset) {
  char* const place = static_cast<char*>(tensor.data_ptr()) + offset;
  if (tensor.is_cpu()) return static_cast<void>(std::memset(place, 0, 1));
  using Fill = int (*)(void*, unsigned char, std::size_t);
  reinterpret_cast<Fill>(dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuMemsetD8_v2"))(place, 0, 1);
}

void write_to_object(pybind11::handle tensor, std::int64_t offset) {
  TORCH_CHECK(THPVariable_Check(tensor.ptr()), "that is no tensor");
  write_byte(THPVariable_Unpack(tensor.ptr()), offset);
}

struct Writer {};

}  // namespace

TORCH_LIBRARY(unseen_writes, library) { library.def("write", write_byte); }

PYBIND11_MODULE(unseen_writes, module) {
  module.def("write", write_to_object, pybind11::arg("tensor"), pybind11::arg("offset"));
  pybind11::class_<Writer>(module, "Writer")
      .def(pybind11::init())
      .def("write", [](Writer& /*self*/, const pybind11::list& tensors, std::int64_t offset) {
        write_to_object(tensors[0], offset);
      });
}
