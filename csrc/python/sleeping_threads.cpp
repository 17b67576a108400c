// Finds a moment at which no other Python thread can launch a kernel.
//
// While this thread holds the GIL, no other can begin a call into native code. One that is inside
// such a call already, as in a graph's replay, goes on until it needs the GIL again or waits for
// something else. Either way it falls asleep.

#include <fstream>

#include "base/on_exit.h"
#include "python/bindings.h"

namespace py = pybind11;

namespace torch_pool {
namespace {

struct SleepTuning {
  /// A call that launches kernels is over much sooner. Meanwhile every Python thread stands still.
  std::chrono::milliseconds patience{200};
  /// A thread also sleeps for a moment on a lock of the driver's, so it is looked at twice.
  std::chrono::microseconds nap{200};
};
constexpr SleepTuning kSleep;

thread_local bool holds_other_threads = false;

/// One that has ended counts too.
bool is_asleep(unsigned long thread) {
  std::string status;
  std::getline(std::ifstream("/proc/self/task/" + std::to_string(thread) + "/stat"), status);
  const std::size_t name_end = status.rfind(") ");
  return name_end == std::string::npos || status[name_end + 2] == 'S';
}

/// As the kernel numbers it.
unsigned long id_of(const PyThreadState& thread) {
#if PY_VERSION_HEX >= 0x030B0000
  return thread.native_thread_id;
#else
  clockid_t clock = 0;  // Linux makes it of that number.
  return pthread_getcpuclockid(thread.thread_id, &clock) == 0 ? ~(clock >> 3) : 0;
#endif
}

std::vector<unsigned long> other_threads() {
  std::vector<unsigned long> threads;
  for (PyThreadState* each = PyInterpreterState_ThreadHead(PyInterpreterState_Get());
       each != nullptr; each = PyThreadState_Next(each)) {
    if (each->thread_id != PyThread_get_thread_ident()) threads.push_back(id_of(*each));
  }
  return threads;
}

bool others_fall_asleep() {
  const Instant end = Instant::clock::now() + kSleep.patience;
  for (int look = 0; look < 2; ++look) {
    for (std::vector<unsigned long> awake = other_threads(); !awake.empty();) {
      if (Instant::clock::now() > end) return false;
      std::this_thread::sleep_for(kSleep.nap);
      std::erase_if(awake, is_asleep);
    }
  }
  return true;
}

}  // namespace

void let_others_run(const std::function<void()>& step) {
  if (Py_IsInitialized() == 0 || PyGILState_Check() == 0 || holds_other_threads) return step();
  const py::gil_scoped_release released;
  step();
}

bool while_others_sleep(const std::function<void()>& step, bool insists) {
  const py::gil_scoped_acquire gil;
  if (!others_fall_asleep() && !insists) return false;
  const OnExit let_go(
      [before = std::exchange(holds_other_threads, true)] { holds_other_threads = before; });
  step();
  return true;
}

}  // namespace torch_pool
