// Native code's calls into Python, and its errors on the way out.

#include "memory/misuse.h"
#include "python/bindings.h"

namespace py = pybind11;
using namespace pybind11::literals;

namespace torch_pool {
namespace {

py::object error_class(const char* name) {
  return py::module_::import("torch_pool._errors").attr(name);
}

void set_out_of_memory(const OutOfMemory& error) {
  const Shortage& shortage = error.shortage();
  const py::object kind =
      error_class(shortage.is_over_budget() ? "BudgetExceeded" : "OutOfMemoryError");
  py::set_error(kind, kind(error.what(), **to_python(shortage)));
}

}  // namespace

py::dict to_python(const Shortage& shortage) {
  return py::dict("requested"_a = shortage.requested, "budget"_a = budget_in(shortage),
                  "used"_a = shortage.used(), "device_free"_a = shortage.device_free);
}

void raise_in_python(const char* name, const std::string& message) {
  const py::gil_scoped_acquire gil;
  py::set_error(error_class(name), message.c_str());
  throw py::error_already_set();
}

void bind_errors() {
  py::register_local_exception_translator([](std::exception_ptr thrown) {
    try {
      std::rethrow_exception(std::move(thrown));
    } catch (const OutOfMemory& error) {
      set_out_of_memory(error);
    } catch (const Exhausted& error) {
      const py::object kind = error_class("OutOfMemoryError");
      py::set_error(kind, kind(error.what(), "requested"_a = error.requested()));
    } catch (const InvalidSize& error) {
      py::set_error(error_class("InvalidSizeError"), error.what());
    } catch (const OutOfBounds& error) {
      py::set_error(error_class("OutOfBoundsError"), error.what());
    } catch (const WrongKind& error) {
      py::set_error(error_class("WrongKindError"), error.what());
    } catch (const PauseError& error) {
      py::set_error(error_class("PauseError"), error.what());
    } catch (const InvalidPointer& error) {
      py::set_error(error_class("InvalidPointerError"), error.what());
    } catch (const UseAfterClose& error) {
      py::set_error(error_class("ClosedError"), error.what());
    } catch (const DriverError& error) {
      py::set_error(error_class("DriverError"), error.what());
    } catch (const Error& error) {
      py::set_error(error_class("Error"), error.what());
    }
  });
}

Runtime python_runtime() {
  Runtime runtime;
  runtime.warn = [](const std::string& message) {
    const py::gil_scoped_acquire gil;
    if (PyErr_WarnEx(PyExc_UserWarning, message.c_str(), 1) != 0) throw py::error_already_set();
  };
  runtime.collect_garbage = [] {
    const py::gil_scoped_acquire gil;
    py::module_::import("gc").attr("collect")();
  };
  runtime.pause = interruptible_sleep;
  runtime.begin_waiting = begin_interruptible_wait;
  runtime.let_others_run = let_others_run;
  runtime.while_others_sleep = while_others_sleep;
  runtime.refuse_paused = [](const std::string& message) {
    raise_in_python("PauseError", message);
  };
  runtime.team = distributed_team;
  return runtime;
}

}  // namespace torch_pool
