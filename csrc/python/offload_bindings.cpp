// Offloading's figures, and the gate for tensors that are not a GPU's.

#include "base/process.h"
#include "gate/device_gate.h"
#include "python/bindings.h"

namespace py = pybind11;
using namespace pybind11::literals;

namespace torch_pool {
namespace {

std::int64_t in_microseconds(Seconds time) {
  return std::chrono::round<std::chrono::microseconds>(time).count();
}

/// Fields of `torch_pool.Stats`.
py::dict offload_stats(Guard& guard) {
  const OffloadReport report = guard.offloader().report();
  return py::dict(
      "offloaded_weight_bytes"_a = report.weights, "offloaded_optimizer_bytes"_a = report.state,
      "offloaded_activation_bytes"_a = report.activations,
      "offload_step_bytes"_a = report.fetched + report.sent,
      "offload_step_fetched_bytes"_a = report.fetched,
      "offload_step_microseconds"_a = in_microseconds(report.waiting),
      "dropped_bytes"_a = report.dropped, "recompute_step_bytes"_a = report.recomputed,
      "recompute_step_microseconds"_a = in_microseconds(report.time_recomputing),
      "offload_step_spilled_bytes"_a = report.spilled,
      "offload_step_in_place_bytes"_a = report.in_place,
      "offload_step_in_place_microseconds"_a = in_microseconds(report.time_in_place),
      "offload_step_in_place_operator"_a = report.busiest, "offload_remedy"_a = report.remedy());
}

/// Those of jobs that have ended before they were warned.
std::vector<std::string> take_offload_warnings() {
  std::vector<std::string> warnings;
  for (DeviceGate* gate = DeviceGate::first(); gate != nullptr; gate = gate->next()) {
    warnings.push_back(gate->offloader().take_warning());
  }
  std::erase(warnings, "");
  return warnings;
}

}  // namespace

void bind_offloading(py::module_& module) {
  module.def("offload_stats", &offload_stats);
  module.def("take_offload_warnings", &take_offload_warnings);
  // For tests, whose CPU tensors live in the pool of a simulated device.
  module.def("offload_cpu_tensors", [](std::shared_ptr<Guard> guard) {
    watch_pointers();
    DeviceGate::attach(c10::kCPU, std::move(guard), {});
  });
}

}  // namespace torch_pool
