// Lets Ctrl-C end a wait for memory.
//
// Python runs its signal handlers on the main thread alone. During a backward pass that thread is
// blocked, and another one does the waiting. So for as long as that one waits, it takes the signal
// itself and raises the `KeyboardInterrupt`, which autograd carries to the main thread.

#include <atomic>
#include <csignal>

#include "python/bindings.h"

namespace py = pybind11;

namespace torch_pool {
namespace {

std::atomic<bool> interrupted{false};

/// Takes SIGINT from Python while it lives. Made and destroyed under the GIL.
class InterruptCatcher {
 public:
  InterruptCatcher() {
    struct sigaction own{};
    own.sa_handler = [](int /*signal*/) { interrupted = true; };
    sigaction(SIGINT, &own, &pythons_);
  }
  InterruptCatcher(const InterruptCatcher&) = delete;
  InterruptCatcher& operator=(const InterruptCatcher&) = delete;
  ~InterruptCatcher() {
    sigaction(SIGINT, &pythons_, nullptr);
    if (interrupted.exchange(false)) PyErr_SetInterrupt();
  }

 private:
  struct sigaction pythons_{};
};

/// A program that handles the signal itself may not want an exception.
bool should_catch_interrupts() {
  const py::module_ signal = py::module_::import("signal");
  return signal.attr("getsignal")(SIGINT).is(signal.attr("default_int_handler")) &&
         py::module_::import("torch").attr("_C").attr("_current_graph_task_id")().cast<int>() >= 0;
}

}  // namespace

std::shared_ptr<void> begin_interruptible_wait() {
  static std::weak_ptr<InterruptCatcher> shared;  // Each device has a backward thread of its own.
  const py::gil_scoped_acquire gil;
  if (!should_catch_interrupts()) return nullptr;
  std::shared_ptr<InterruptCatcher> catcher = shared.lock();
  if (!catcher) shared = catcher = std::make_shared<InterruptCatcher>();
  return {nullptr, [catcher](void* /*none*/) mutable {
            const py::gil_scoped_acquire gil;
            catcher.reset();
          }};
}

// Most operators have released the GIL by now, but not all.
void interruptible_sleep(Seconds time) {
  const py::gil_scoped_acquire gil;
  if (interrupted && should_catch_interrupts() && interrupted.exchange(false)) {
    PyErr_SetNone(PyExc_KeyboardInterrupt);
    throw py::error_already_set();
  }
  if (PyErr_CheckSignals() != 0) throw py::error_already_set();
  const py::gil_scoped_release released;
  std::this_thread::sleep_for(time);
}

}  // namespace torch_pool
