// The extension module, and the parts of it that work without CUDA.

#include "python/bindings.h"
#include "trace/replay.h"

namespace py = pybind11;
using namespace pybind11::literals;

namespace torch_pool {

py::dict to_python(const Stats& stats) {
  py::dict fields;
  const auto add_with_peak = [&](const std::string& name, const Tally& tally) {
    fields[py::str(name)] = tally.current;
    fields[py::str("peak_" + name)] = tally.peak;
  };
  add_with_peak("live_bytes", stats.live_bytes.all);
  add_with_peak("held_bytes", stats.held_bytes.all);
  add_with_peak("pending_bytes", stats.pending_bytes);
  add_with_peak("stranded_bytes", stats.stranded_bytes);
  const Activity& activity = stats.activity;
  fields["pages_created"] = activity.pages_created;
  fields["pages_mapped"] = activity.pages_mapped;
  fields["pages_unmapped"] = activity.pages_unmapped;
  fields["pages_released"] = activity.pages_released;
  fields["pages_moved"] = activity.pages_moved;
  fields["driver_calls"] = activity.driver_calls();
  fields["stream_waits"] = activity.stream_waits;
  fields["host_waits"] = activity.host_waits;
  return fields;
}

namespace {

void bind_replay(py::module_& module) {
  py::class_<Trace>(module, "Trace", py::module_local())
      .def(py::init(&parse_trace), "text"_a)
      .def("__len__", [](const Trace& trace) { return trace.events.size(); })
      .def_readonly("peak_live", &Trace::peak_live);
  py::class_<ReplayResult>(module, "ReplayResult", py::module_local())
      .def_readonly("events", &ReplayResult::events)
      .def_readonly("out_of_memory", &ReplayResult::out_of_memory)
      .def_readonly("driver_calls_by_step", &ReplayResult::driver_calls_by_step)
      .def_property_readonly("stats", [](const ReplayResult& r) { return to_python(r.stats); })
      .def_property_readonly("peak_live_and_pending", [](const ReplayResult& result) {
        return result.stats.requested_bytes.all.peak;
      });
  module.def("simulate",
             [](const Trace& trace, Bytes capacity, const py::dict& given, std::size_t lag) {
               const Settings settings = with_change({}, given);
               const py::gil_scoped_release released;
               return simulate(trace, capacity, settings, lag);
             });
}

}  // namespace
}  // namespace torch_pool

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
  torch_pool::bind_settings(module);
  torch_pool::bind_errors();
  torch_pool::bind_guard(module);
  torch_pool::bind_replay(module);
#ifdef TORCH_POOL_WITH_CUDA
  torch_pool::bind_cuda(module);
#endif
}
