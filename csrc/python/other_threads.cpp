// Keeps a program's other threads away from the GPU for a moment.
//
// While this thread holds the GIL, no other can begin a call into PyTorch. One that is inside such
// a call already goes on without the GIL, so each must be seen to be waiting for something else.

#include <array>

#include "base/on_exit.h"
#include "python/bindings.h"

namespace py = pybind11;

namespace torch_pool {
namespace {

struct WaitingPlace {
  std::string_view module;
  std::string_view function;  ///< Empty for any.
};

/// Functions whose calls into native code only wait, and never touch a tensor.
constexpr std::array<WaitingPlace, 15> kWaitingPlaces{{
    {"threading", "wait"},
    {"threading", "join"},
    {"threading", "_wait_for_tstate_lock"},
    {"threading", "acquire"},
    {"concurrent.futures.thread", "_worker"},
    {"multiprocessing.connection", "_recv"},
    {"queue", ""},
    {"selectors", ""},
    {"socket", ""},
    {"ssl", ""},
    {"subprocess", ""},
    {"ipykernel.heartbeat", ""},
    {"ipykernel.iostream", ""},
    {"ipykernel.parentpoller", ""},
    {"torch._inductor.compile_worker.subproc_pool", "_recv_msg"},
}};

bool is_waiting(const py::handle& frame, bool may_be_in_backward) {
  const std::string module = py::str(frame.attr("f_globals").attr("get")("__name__"));
  const std::string function = py::str(frame.attr("f_code").attr("co_name"));
  if (module == "torch.autograd.graph" && function == "_engine_run_backward")
    return may_be_in_backward;
  return std::ranges::any_of(kWaitingPlaces, [&](const WaitingPlace& place) {
    return place.module == module && (place.function.empty() || place.function == function);
  });
}

/// A backward pass waits for a thread of each GPU that it uses. If this is the only such thread,
/// the pass stands still.
bool is_the_only_backward_thread() {
  const py::object native = py::module_::import("torch").attr("_C");
  if (native.attr("_current_graph_task_id")().cast<int>() < 0) return false;
  int gpus_in_use = 0;
  if (py::hasattr(native, "_cuda_hasPrimaryContext")) {
    const int count = native.attr("_cuda_getDeviceCount")().cast<int>();
    for (int device = 0; device < count; ++device)
      gpus_in_use += native.attr("_cuda_hasPrimaryContext")(device).cast<bool>() ? 1 : 0;
  }
  return gpus_in_use <= 1;
}

thread_local bool holds_other_threads = false;

}  // namespace

bool is_holding_other_threads() { return holds_other_threads; }

void hold_gil_during(const std::function<void()>& step) {
  holds_other_threads = true;
  const OnExit end([] { holds_other_threads = false; });
  step();
}

bool hold_other_threads(const std::function<void()>& step) {
  const py::gil_scoped_acquire gil;
  const bool may_be_in_backward = is_the_only_backward_thread();
  const py::object list_frames = py::module_::import("sys").attr("_current_frames");
  // From here on no Python code may run, because that would let other threads have the GIL. The
  // collector could run finalizers.
  const int was_collecting = PyGC_Disable();
  const OnExit restore([&] {
    if (was_collecting != 0) PyGC_Enable();
  });
  const py::dict frames = list_frames();
  for (const auto& [thread, frame] : frames) {
    if (thread.cast<unsigned long>() != PyThread_get_thread_ident() &&
        !is_waiting(frame, may_be_in_backward)) {
      return false;
    }
  }
  hold_gil_during(step);
  return true;
}

}  // namespace torch_pool
