// Lets the debugging allocators hear of the program's waits.
//
// PyTorch reports its events and synchronisations to tools such as its stream sanitizer, wherever
// they are made: in Python, in autograd or in a process group.

#include <c10/core/impl/GPUTrace.h>

#include "base/process.h"
#include "gate/checked_call.h"
#include "python/bindings.h"
#include "python/wrapper.h"
#include "torch/allocator.h"

namespace py = pybind11;

namespace torch_pool {
namespace {

enum class Wait : std::uint8_t {
  device,
  stream,
  generic_stream,
  stream_query,
  generic_stream_query,
  event_query,
  generic_event_query,
};

/// PyTorch makes the stream's device current before it reports.
StreamClocks::Queue queue_named(std::uintptr_t handle) {
  const c10::DeviceIndex device = c10::cuda::current_device();
  return {device,
          Allocator::get().devices().stream_named(device, to_pointer<cudaStream_t>(handle))};
}

/// The zones are checked once the program's own work is done, and then it waits for that too.
PyObject* around_wait(PyObject* /*self*/, PyObject* /*none*/, Original call) {
  if (!CheckedCall::is_wanted()) return call();
  if (!py::reinterpret_steal<py::object>(call())) return nullptr;
  let_others_run(CheckedCall::check_all);
  auto result = py::reinterpret_steal<py::object>(call());
  if (result) CheckedCall::raise_any();
  return result.release().ptr();
}

/// A query that succeeds orders the program as a wait does, but PyTorch reports only waits.
PyObject* around_query(PyObject* self, PyObject* /*none*/, Original call) {
  auto result = py::reinterpret_steal<py::object>(call());
  if (result.ptr() == Py_True) py::handle(self).attr("synchronize")();
  return result.release().ptr();
}

}  // namespace

void watch_waits() {
  using Id = std::uintptr_t;
  StreamClocks* const clocks = &DeviceGate::clocks();
  const py::object trace = py::module_::import("torch.cuda._gpu_trace");
  const auto on = [&](const std::string& name, auto callback) {
    trace.attr(("register_callback_for_" + name).c_str())(py::cpp_function(callback));
  };
  on("event_record", [=](Id event, Id stream) { clocks->record(event, queue_named(stream)); });
  on("event_wait", [=](Id event, Id stream) { clocks->stream_waits(queue_named(stream), event); });
  on("event_deletion", [=](Id event) {
    if (!in_forked_child()) clocks->forget(event);
  });
  on("event_synchronization", [=](Id event) { clocks->host_waits_for_event(event); });
  on("stream_synchronization",
     [=](Id stream) { clocks->host_waits_for_stream(queue_named(stream)); });
  on("device_synchronization", [=] { clocks->host_waits_for_device(c10::cuda::current_device()); });

  const py::object core = py::module_::import("torch").attr("_C");
  Wrapper<Wait::device>::install(core, "_cuda_synchronize", around_wait);
  Wrapper<Wait::stream>::install(core.attr("_CudaStreamBase"), "synchronize", around_wait);
  Wrapper<Wait::generic_stream>::install(core.attr("Stream"), "synchronize", around_wait);
  Wrapper<Wait::stream_query>::install(core.attr("_CudaStreamBase"), "query", around_query);
  Wrapper<Wait::generic_stream_query>::install(core.attr("Stream"), "query", around_query);
  Wrapper<Wait::event_query>::install(core.attr("_CudaEventBase"), "query", around_query);
  Wrapper<Wait::generic_event_query>::install(core.attr("Event"), "query", around_query);
  if (c10::impl::GPUTrace::get_trace() == nullptr) Allocator::stop_telling_sanitizer();
  core.attr("_activate_gpu_trace")();
}

}  // namespace torch_pool
