// Recording, reading and replaying traces.

#include "python/bindings.h"
#include "trace/replay.h"
#include "trace/trace_writer.h"

namespace py = pybind11;
using namespace pybind11::literals;

namespace torch_pool {
namespace {

py::dict portrait_in_python(const Portrait& portrait) {
  py::list samples;
  for (const auto& [event, live, held, on_host] : portrait.samples) {
    samples.append(py::make_tuple(event, live, held, on_host));
  }
  py::list blocks;
  for (const SegmentView& segment : portrait.at_peak) {
    for (const BlockView& block : segment.blocks) {
      constexpr std::array kStates{"live", "pending", "free"};
      blocks.append(py::make_tuple(raw(block.range.start), block.range.size,
                                   kStates.at(static_cast<std::size_t>(block.state))));
    }
  }
  return py::dict("samples"_a = samples, "steps"_a = portrait.steps,
                  "peak_event"_a = portrait.peak_event, "blocks"_a = blocks, "cap"_a = portrait.cap,
                  "failed_request"_a = portrait.failed_request);
}

}  // namespace

void record_trace(Pool& pool, const std::optional<std::string>& path) {
  // The old file is complete before the new one, which may have its name, is opened.
  pool.observation().exchange_journal(nullptr);
  if (path) pool.observation().exchange_journal(std::make_shared<TraceWriter>(*path));
}

void bind_traces(py::module_& module) {
  module.attr("LARGEST_TRACE") = kLargestTrace;
  py::class_<Trace>(module, "Trace", py::module_local())
      .def(py::init(&parse_trace), "text"_a)
      .def("__len__", [](const Trace& trace) { return trace.events.size(); })
      .def_readonly("peak_live", &Trace::peak_live)
      .def_readonly("is_cut", &Trace::is_cut);
  py::class_<ReplayResult>(module, "ReplayResult", py::module_local())
      .def_readonly("events", &ReplayResult::events)
      .def_readonly("out_of_memory", &ReplayResult::out_of_memory)
      .def_readonly("driver_calls_by_step", &ReplayResult::driver_calls_by_step)
      .def_property_readonly("stats", [](const ReplayResult& r) { return to_python(r.stats); })
      .def_property_readonly("portrait",
                             [](const ReplayResult& r) { return portrait_in_python(r.portrait); })
      .def_property_readonly("peak_live_and_pending", [](const ReplayResult& result) {
        return result.stats.requested_bytes.all.peak;
      });
  module.def("simulate", [](const Trace& trace, Bytes capacity, const py::dict& given,
                            std::size_t lag, const Progress& progress, bool portrays) {
    const Settings settings = with_change({}, given);
    const py::gil_scoped_release released;
    return simulate(trace, capacity, settings, lag, {progress, portrays});
  });
}

}  // namespace torch_pool
