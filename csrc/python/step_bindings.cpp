// What `explain_peak()` needs.

#include "python/bindings.h"
#include "python/step_watcher.h"

namespace py = pybind11;

namespace torch_pool {
namespace {

using SetCompiler = std::function<py::object(const py::object&)>;

/// Calls Python from between two operators, where PyTorch would swallow an exception, and
/// `torch.compile` would trace the function.
std::size_t locate_in_python(const StepWatcher::Locate& locate, const SetCompiler& set_compiler) {
  const py::gil_scoped_acquire gil;
  const py::error_scope error_under_way;
  const py::object compiler = set_compiler(py::none());
  std::size_t site = 0;
  try {
    site = locate();
  } catch (py::error_already_set& error) {
    error.matches(PyExc_KeyboardInterrupt) ? PyErr_SetInterrupt()
                                           : error.discard_as_unraisable("explain_peak()");
  }
  set_compiler(compiler);
  return site;
}

std::shared_ptr<StepWatcher> new_watcher(const std::string& device, Bytes live,
                                         const StepWatcher::Locate& locate,
                                         const SetCompiler& set_compiler) {
  return std::make_shared<StepWatcher>(c10::Device(device), live,
                                       std::bind_front(locate_in_python, locate, set_compiler));
}

py::list calls_of(const StepLog& log) {
  py::list calls;
  for (const auto& [name, node, sequence, site, needs_gradients] : log.calls()) {
    calls.append(py::make_tuple(name, node, sequence, site, needs_gradients));
  }
  return calls;
}

py::list allocations_of(const StepLog& log) {
  py::list allocations;
  for (const auto& [size, call, born, freed, shape, dtype, maker] : log.allocations()) {
    allocations.append(py::make_tuple(
        size, call == StepLog::kNever ? std::nullopt : std::optional(call), born,
        std::min(freed, log.live().size()), py::tuple(py::cast(shape)), dtype, maker));
  }
  return allocations;
}

}  // namespace

void bind_steps(py::module_& module) {
  py::class_<StepLog>(module, "StepLog", py::module_local())
      .def("calls", &calls_of)
      .def("allocations", &allocations_of)
      .def("live", &StepLog::live)
      .def("in_backward", &StepLog::in_backward)
      .def("has_failed", &StepLog::has_failed);
  py::class_<StepWatcher, std::shared_ptr<StepWatcher>>(module, "StepWatcher", py::module_local())
      .def(py::init(&new_watcher))
      // `handle` is a storage's `_cdata`.
      .def("add_earlier",
           [](StepWatcher& self, std::uintptr_t handle) {
             self.add_earlier(*to_pointer<c10::StorageImpl*>(Address{handle}));
           })
      .def("start", &StepWatcher::start)
      .def("stop", &StepWatcher::stop);
}

}  // namespace torch_pool
