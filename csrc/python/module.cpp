// The extension module, and the parts of it that work without CUDA.

#include "base/host_memory.h"
#include "python/bindings.h"

namespace py = pybind11;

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
  add_with_peak("spilled_bytes", stats.spilled_bytes);
  fields["paused_bytes"] = stats.paused_bytes.current;
  fields["inherited_bytes"] = stats.inherited_bytes;
  fields["host_bytes"] = stats.host_page_bytes.current + stats.cached_host_bytes;
  const Activity& activity = stats.activity;
  fields["pages_created"] = activity.pages_created;
  fields["pages_mapped"] = activity.pages_mapped;
  fields["pages_unmapped"] = activity.pages_unmapped;
  fields["pages_released"] = activity.pages_released;
  fields["pages_moved"] = activity.pages_moved;
  fields["driver_calls"] = activity.driver_calls();
  fields["driver_microseconds"] = activity.driver_nanoseconds / 1000;
  fields["stream_waits"] = activity.stream_waits;
  fields["host_waits"] = activity.host_waits;
  fields["ignored_driver_errors"] = stats.ignored_driver_errors;
  return fields;
}

}  // namespace torch_pool

// It does not declare `mod_gil_not_used`, so a free-threaded Python turns the GIL on to load it.
PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
  torch_pool::bind_settings(module);
  torch_pool::bind_errors();
  torch_pool::bind_guard(module);
  torch_pool::bind_offloading(module);
  torch_pool::bind_debugging(module);
  torch_pool::bind_memory(module);
  torch_pool::bind_traces(module);
  torch_pool::bind_steps(module);
  torch_pool::bind_turns(module);
  torch_pool::bind_object_search(module);
  module.def("available_host_memory", [] { return torch_pool::read_host_memory().free; });
  module.def("no_stats", [] { return torch_pool::to_python(torch_pool::Stats{}); });
#ifdef TORCH_POOL_WITH_CUDA
  torch_pool::bind_cuda(module);
#endif
}
