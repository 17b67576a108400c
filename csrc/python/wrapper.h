#pragma once

#include <c10/util/FunctionRef.h>
#include <torch/csrc/Exceptions.h>

#include "base/errors.h"

namespace torch_pool {

using Original = c10::function_ref<PyObject*()>;
using Around = PyObject* (*)(PyObject* self, PyObject* arguments, Original call);

/// Python keeps functions of several types in one field.
template <typename To, typename From>
To as_function(From function) {
  return reinterpret_cast<To>(reinterpret_cast<void (*)()>(function));
}

/// Puts code around one of PyTorch's native functions, whose Python object stays the same.
///
/// Python gives such a function no state of its own, so each wrapper needs another `kName`.
template <auto kName>
struct Wrapper {
  static inline PyMethodDef original{};
  static inline PyMethodDef replacement{};
  static inline Around around = nullptr;

  static PyObject* call_with_keywords(PyObject* self, PyObject* arguments, PyObject* keywords) {
    try {
      return around(self, arguments, [&] {
        if ((original.ml_flags & METH_KEYWORDS) == 0) return original.ml_meth(self, arguments);
        return as_function<PyCFunctionWithKeywords>(original.ml_meth)(self, arguments, keywords);
      });
    } catch (...) {
      torch::translate_exception_to_python(std::current_exception());
      return nullptr;
    }
  }
  static PyObject* call(PyObject* self, PyObject* arguments) {
    return call_with_keywords(self, arguments, nullptr);
  }

  /// Some of the functions are missing from some releases.
  static void install(const pybind11::object& owner, const char* name, Around step) {
    const pybind11::object function = pybind11::getattr(owner, name, pybind11::none());
    PyMethodDef** definition = nullptr;
    if (Py_IS_TYPE(function.ptr(), &PyMethodDescr_Type)) {
      definition = &reinterpret_cast<PyMethodDescrObject*>(function.ptr())->d_method;
    } else if (PyCFunction_Check(function.ptr())) {
      definition = &reinterpret_cast<PyCFunctionObject*>(function.ptr())->m_ml;
    }
    if (definition == nullptr || *definition == &replacement) return;
    TP_CHECK(((*definition)->ml_flags & METH_FASTCALL) == 0, "PyTorch has changed a function");
    around = step;
    original = replacement = **definition;
    const bool has_keywords = (original.ml_flags & METH_KEYWORDS) != 0;
    replacement.ml_meth = has_keywords ? as_function<PyCFunction>(&call_with_keywords) : &call;
    *definition = &replacement;
  }
};

}  // namespace torch_pool
