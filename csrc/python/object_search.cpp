// Looks through Python's objects without harming other threads.
//
// A thread may lose the GIL while it builds a tuple, as in `tuple(x.cuda() for x in batch)`. It
// fails with `SystemError` if it wakes up to find a second reference to that tuple. The collector
// knows such tuples, so no Python code may run while one of its answers is held.
//
// Nothing below lets another thread in. Each result is made before the search begins, because up to
// Python 3.11 making a container may start a collection, and so run finalizers. Appending to a list
// never does.

#include <vector>

#include "python/bindings.h"

namespace py = pybind11;

namespace torch_pool {
namespace {

/// Goes by an object's real type, since `__class__` and `__instancecheck__` may be Python code.
py::list instances_of(const py::list& classes) {
  std::vector<PyTypeObject*> kinds;
  for (const py::handle each : classes) {
    kinds.push_back(reinterpret_cast<PyTypeObject*>(each.cast<py::type>().ptr()));
  }
  py::list found;
  const py::list everything = py::module_::import("gc").attr("get_objects")();
  for (const py::handle object : everything) {
    const auto is_its_kind = [&](PyTypeObject* kind) {
      return PyObject_TypeCheck(object.ptr(), kind) != 0;
    };
    if (std::ranges::any_of(kinds, is_its_kind)) found.append(object);
  }
  return found;
}

/// What `item` refers to, less what the collector does not track. A tuple with only one reference
/// may be unfinished, so its items take its place.
py::list referents_of(const py::handle& item) {
  py::list found;
  std::vector<PyObject*> met;
  const auto open = [&](PyObject* object) {
    const visitproc note = [](PyObject* referent, void* list) {
      static_cast<std::vector<PyObject*>*>(list)->push_back(referent);
      return 0;
    };
    if (PyObject_IS_GC(object) != 0) Py_TYPE(object)->tp_traverse(object, note, &met);
  };
  open(item.ptr());
  std::size_t next = 0;
  while (next < met.size()) {
    PyObject* const object = met[next++];
    if (PyObject_GC_IsTracked(object) == 0) continue;
    if (PyTuple_Check(object) != 0 && Py_REFCNT(object) == 1) {
      open(object);
    } else {
      found.append(py::handle(object));
    }
  }
  return found;
}

}  // namespace

void bind_object_search(py::module_& module) {
  module.def("instances_of", &instances_of);
  module.def("referents_of", &referents_of);
}

}  // namespace torch_pool
