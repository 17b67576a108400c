// The debugging mode, as far as it needs no CUDA.

#include <torch/csrc/autograd/python_variable.h>

#include <cstdlib>

#include "gate/checked_call.h"
#include "python/bindings.h"

namespace py = pybind11;

namespace torch_pool {
namespace {

/// Containers of tensors nest no deeper in the arguments of a kernel's launcher.
constexpr int kDeepestArgument = 3;

// NOLINTNEXTLINE(misc-no-recursion): the depth is bounded.
void add_tensors(CheckedCall& call, py::handle value, int depth = kDeepestArgument) {
  if (THPVariable_Check(value.ptr())) return call.add(THPVariable_Unpack(value.ptr()), true);
  if (depth == 0) return;
  if (py::isinstance<py::dict>(value)) {
    for (const auto& [key, each] : value.cast<py::dict>()) add_tensors(call, each, depth - 1);
  } else if (py::isinstance<py::list>(value) || py::isinstance<py::tuple>(value)) {
    for (const py::handle each : value) add_tensors(call, each, depth - 1);
  }
}

/// A native function that calls `function`, and tells the debugging allocators of each call.
py::cpp_function checked(const py::object& function, const std::string& name) {
  static auto* const names = new std::set<std::string>;
  const std::string_view what = *names->insert(name).first;
  const auto call_checked = [function, what](const py::args& arguments,
                                             const py::kwargs& keywords) {
    if (!CheckedCall::is_wanted()) return function(*arguments, **keywords);
    CheckedCall call(Site::Kind::foreign_call, what);
    add_tensors(call, arguments);
    add_tensors(call, keywords);
    call.begin();
    py::object result = function(*arguments, **keywords);
    add_tensors(call, result);
    call.end();
    return result;
  };
  py::options options;
  options.disable_function_signatures();
  const auto own_name = py::getattr(function, "__name__", py::str(name)).cast<std::string>();
  const std::string text = py::str(py::getattr(function, "__doc__", py::none()));
  return {call_checked, py::name(own_name.c_str()), text.c_str()};
}

void start_debugging() {
  CheckedCall::set_language({locate_site, [](const std::string& message) {
                               raise_in_python("MemoryBugError", message);
                             }});
  DeviceGate::start_debugging();
}

/// For tests, whose CPU tensors live in the pool of a simulated device.
void bind_cpu_tensors(py::module_& module) {
  module.def("allocate_checked", [](Bytes size) {
    return raw(CheckedCall::allocate(*DeviceGate::of(c10::kCPU), {size}).block.start);
  });
  module.def("free_checked", [](std::uintptr_t address) {
    DeviceGate::of(c10::kCPU)->debugger().free(Address{address});
  });
}

}  // namespace

void bind_debugging(py::module_& module) {
  module.def("start_debugging", &start_debugging, ReleaseGil());
  module.def("is_debugging", &DeviceGate::is_debugging);
  module.def("checked", &checked);
  module.def("check_all", &CheckedCall::check_all, ReleaseGil());
  // Python's own exit handlers cannot change the status.
  module.def("fail_at_exit", [] { Py_AtExit([] { std::_Exit(EXIT_FAILURE); }); });
  bind_cpu_tensors(module);
}

}  // namespace torch_pool
