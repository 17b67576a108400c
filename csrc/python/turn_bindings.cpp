// `torch_pool.turn()`, and simulated devices that processes share.

#include <cstdlib>

#include "guard/guard.h"
#include "python/bindings.h"
#include "sim/sim_driver.h"

#ifdef TORCH_POOL_WITH_CUDA
#include "base/process.h"
#include "torch/allocator.h"
#endif

namespace py = pybind11;

namespace torch_pool {
namespace {

std::string from_environment(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

/// It does not import `torch.distributed`.
bool has_process_group() {
  const py::gil_scoped_acquire gil;
  try {
    const py::object module = py::module_::import("sys").attr("modules")["torch.distributed"];
    return module.attr("is_initialized")().cast<bool>() &&
           module.attr("get_world_size")().cast<int>() > 1;
  } catch (const py::error_already_set& error) {
    if (!error.matches(PyExc_Exception)) throw;
    return false;  // It is not loaded, or not built in.
  }
}

std::shared_ptr<SimDriver> shared_sim_driver(Bytes capacity) {
  auto device = std::make_shared<SimDriver>(DeviceTraits{.capacity = capacity});
  try {
    device->share_with_other_processes("simulated-" + std::to_string(capacity));
  } catch (const Error&) {
    return device;  // It is this process's alone, and its guard will say so.
  }
  return device;
}

}  // namespace

std::uint64_t distributed_team() {
  const auto is_plural = [](const char* name) {
    return std::strtol(from_environment(name).c_str(), nullptr, 10) > 1;
  };
  if (!is_plural("WORLD_SIZE") && !is_plural("OMPI_COMM_WORLD_SIZE") && !has_process_group())
    return 0;
  // Jobs that do not say where their ranks meet all count as one.
  const std::string meeting =
      from_environment("MASTER_ADDR") + ":" + from_environment("MASTER_PORT");
  return std::hash<std::string>{}(meeting) | 1U;
}

void bind_turns(py::module_& module) {
  module.def("shared_sim_driver", &shared_sim_driver);
  module.def(
      "enter_turn",
      [](Guard& guard, std::uintptr_t stream) {
        guard.cooperation().enter_scope({Stream{stream}});
      },
      ReleaseGil());
  module.def("leave_turn", [](Guard& guard) { guard.cooperation().leave_scope(); }, ReleaseGil());
#ifdef TORCH_POOL_WITH_CUDA
  module.def(
      "enter_turn_everywhere",
      [] {
        if (!in_forked_child()) Allocator::get().devices().enter_turn();
      },
      ReleaseGil());
  module.def(
      "leave_turn_everywhere",
      [] {
        if (!in_forked_child()) Allocator::get().devices().leave_turn();
      },
      ReleaseGil());
#endif
}

}  // namespace torch_pool
