// Lets the gate hear of each pointer that Python code takes, before it is taken.
//
// A mark cannot say that in time, and there is none while the gate is down. So the few native
// functions that hand out a pointer get wrappers. Their Python objects stay the same, so that
// `torch.compile` and names that were imported earlier see no change.

#include <torch/csrc/Storage.h>
#include <torch/csrc/autograd/python_variable.h>

#include "gate/checked_call.h"
#include "gate/watched_use.h"
#include "python/bindings.h"
#include "python/wrapper.h"

namespace py = pybind11;

namespace torch_pool {
namespace {

/// Whether the caller is Triton's or Inductor's code, which needs a pointer for one launch only.
bool is_launching() {
  auto frame = py::reinterpret_borrow<py::object>(reinterpret_cast<PyObject*>(PyEval_GetFrame()));
  // They generate some of their functions, and those are in no module.
  for (int depth = 0; depth < 2 && frame && !frame.is_none(); ++depth) {
    if (const std::optional<std::string_view> module = module_of(frame)) {
      return (module->starts_with("triton.") || module->starts_with("torch._inductor.")) &&
             !module->starts_with("torch._inductor.cudagraph");
    }
    frame = frame.attr("f_back");
  }
  return false;
}

void expose_tensor(PyObject* object, bool may_be_launching) {
  if (object == nullptr || !THPVariable_Check(object)) return;
  const c10::TensorImpl& tensor = *THPVariable_Unpack(object).unsafeGetTensorImpl();
  c10::StorageImpl* const storage = tensor.unsafe_storage().unsafeGetStorageImpl();
  if (storage == nullptr || address_in(*storage) == Address{}) return;
  if (DeviceGate::is_debugging()) {
    const bool is_launch = may_be_launching && is_launching();
    return CheckedCall::note_pointer(*storage,
                                     is_launch ? Site::Kind::launch : Site::Kind::pointer);
  }
  if (storage->nbytes() < Offloading::kSmallest) return;
  DeviceGate* const gate =
      DeviceGate::any_is_up() ? DeviceGate::up_for(storage->device()) : nullptr;
  const std::optional<Operand> operand =
      gate != nullptr && may_be_launching && is_launching() ? operand_of(tensor) : std::nullopt;
  operand ? gate->offloader().note_launch(*operand, gate->backend().current_stream())
          : DeviceGate::expose(*storage);
}

void remake_tensor(PyObject* object) {
  if (!THPVariable_Check(object)) return;
  const c10::TensorImpl& tensor = *THPVariable_Unpack(object).unsafeGetTensorImpl();
  if (auto* storage = tensor.unsafe_storage().unsafeGetStorageImpl()) DeviceGate::remake(*storage);
}

PyObject* around_tensor_method(PyObject* self, PyObject* /*none*/, Original call) {
  if (DeviceGate::any_watches() && THPVariable_Check(self) && is_launching()) {
    WatchedUse use;
    use.add(THPVariable_Unpack(self));
    use.begin(false);
  }
  expose_tensor(self, true);
  return call();
}

PyObject* around_storage_method(PyObject* self, PyObject* /*none*/, Original call) {
  if (auto* storage = THPStorage_Unpack(self).unsafeGetStorageImpl()) {
    DeviceGate::is_debugging() ? CheckedCall::note_pointer(*storage, Site::Kind::pointer)
                               : DeviceGate::expose(*storage);
  }
  return call();
}

/// Some methods of a storage read its memory with no operator.
PyObject* around_storage_getter(PyObject* self, PyObject* /*none*/, Original call) {
  remake_tensor(self);
  return call();
}

PyObject* around_export(PyObject* /*module*/, PyObject* arguments, Original call) {
  const bool is_tuple = PyTuple_CheckExact(arguments) && PyTuple_GET_SIZE(arguments) > 0;
  expose_tensor(is_tuple ? PyTuple_GET_ITEM(arguments, 0) : arguments, false);
  return call();
}

/// Compiled code makes its tensors with a function that goes past the dispatcher.
PyObject* around_allocation(PyObject* /*module*/, PyObject* /*arguments*/, Original call) {
  if (!DeviceGate::any_is_up()) return call();
  Passage passage({.kind = Call::Kind::delegates});
  passage.begin();
  auto result = py::reinterpret_steal<py::object>(call());
  if (result) passage.add_result(THPVariable_Unpack(result.ptr()));
  passage.end();
  return result.release().ptr();
}

/// The backward pass of a custom function may give what it has saved to any extension.
void watch_saved_tensors(const py::object& function) {
  static PyGetSetDef original{};
  static PyGetSetDef replacement{};
  const py::object getter = function.attr("saved_tensors");
  TP_CHECK(Py_IS_TYPE(getter.ptr(), &PyGetSetDescr_Type), "PyTorch has changed an attribute");
  PyGetSetDef*& definition = reinterpret_cast<PyGetSetDescrObject*>(getter.ptr())->d_getset;
  if (definition == &replacement) return;
  original = replacement = *definition;
  replacement.get = [](PyObject* self, void* closure) -> PyObject* {
    try {
      auto saved = py::reinterpret_steal<py::tuple>(original.get(self, closure));
      if (!saved) return nullptr;
      for (const py::handle each : saved) remake_tensor(each.ptr());
      return saved.release().ptr();
    } catch (...) {
      torch::translate_exception_to_python(std::current_exception());
      return nullptr;
    }
  };
  definition = &replacement;
}

/// A server may do nothing but replay graphs, which passes no operator and allocates nothing.
void watch_replays(const py::object& graph) {
  const py::object original = py::getattr(graph, "replay", py::none());
  static bool is_installed = false;
  if (original.is_none() || std::exchange(is_installed, true)) return;
  const auto replay = [original](const py::object& self) {
    WatchedUse::before_replay([&] { return self.attr("pool")().cast<PoolId>(); });
    original(self);
  };
  graph.attr("replay") = py::cpp_function(replay, py::name("replay"), py::is_method(graph));
}

}  // namespace

void watch_pointers() {
  const py::object core = py::module_::import("torch").attr("_C");
  const py::object tensor = core.attr("TensorBase");
  const py::object storage = core.attr("StorageBase");
  Wrapper<0>::install(tensor, "data_ptr", around_tensor_method);
  Wrapper<1>::install(tensor, "const_data_ptr", around_tensor_method);
  Wrapper<2>::install(storage, "data_ptr", around_storage_method);
  Wrapper<3>::install(storage, "_share_cuda_", around_storage_method);
  Wrapper<4>::install(core, "_to_dlpack", around_export);
  Wrapper<5>::install(core, "_to_dlpack_versioned", around_export);
  Wrapper<6>::install(core.attr("_dynamo").attr("guards"), "_empty_strided_cuda",
                      around_allocation);
  Wrapper<7>::install(tensor, "untyped_storage", around_storage_getter);
  Wrapper<8>::install(storage, "new", around_storage_method);
  watch_saved_tensors(core.attr("_FunctionBase"));
  watch_replays(py::getattr(core, "_CUDAGraph", py::none()));
}

}  // namespace torch_pool
