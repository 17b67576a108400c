// The parts of the extension module that need a CUDA build of PyTorch.

#include <ATen/cuda/MemPool.h>

#include "base/process.h"
#include "driver/cuda_driver.h"
#include "python/bindings.h"
#include "torch/callers.h"
#include "torch/late_allocator.h"
#include "torch/pinned.h"
#include "trace/replay.h"

namespace py = pybind11;
using namespace pybind11::literals;

namespace torch_pool {
namespace {

std::shared_ptr<caching::CUDAAllocator> allocator() {
  Allocator::get().note_stock();
  return {&Allocator::get(), [](caching::CUDAAllocator* /*never destroyed*/) {}};
}

void bind_installing(py::module_& module) {
  module.def("allocator", &allocator);
  module.def("stock_is_in_use", [] { return caching::get()->initialized(); });
  module.def("take_over", &LateAllocator::take_over, ReleaseGil());
  module.def("finish_install", [] {
    Allocator::get().finish_install();
    watch_pointers();
  });
  module.def("watch_waits", &watch_waits);
  module.def("adopt_storage", [](std::uintptr_t storage) {
    if (storage != 0) LateAllocator::adopt(*to_pointer<c10::StorageImpl*>(Address{storage}));
  });
}

/// Every graph has a private pool, and PyTorch counts the ids of those from 1. Asking takes an id,
/// so only the first answer is exact.
bool may_have_captured() {
  return at::cuda::MemPool::graph_pool_handle(false).first > 1 ||
         at::cuda::MemPool::graph_pool_handle(true).second > 1;
}

void bind_libraries(py::module_& module) {
  module.def("may_have_captured", &may_have_captured);
  module.def("use_plain_outside_regions",
             [] { Allocator::get().libraries().use_plain_outside_regions(); });
}

/// PyTorch holds the GIL while it sends or opens a tensor, and during some allocations.
ShareRuntime python_share_runtime() {
  const py::object command = py::module_::import("torch_pool._core.keeper").attr("command")();
  return {command.cast<std::vector<std::string>>(), let_others_run};
}

/// No thread of ours may be inside the driver while the process exits.
void shut_down() {
  if (in_forked_child()) return;
  Devices& devices = Allocator::get().devices();
  for (const Pool* pool : devices.pools()) devices.guard(device_of(*pool))->shut_down();
}

/// `paths` has a file for each device, or is empty to stop.
void trace_to(const std::vector<std::string>& paths) {
  Allocator::get().devices().prepare_each([paths](Pool& pool) {
    const auto device = static_cast<unsigned char>(device_of(pool));
    record_trace(pool, device < paths.size() ? std::optional(paths[device]) : std::nullopt);
  });
}

void mark_step() {
  if (in_forked_child()) return;
  for (Pool* pool : Allocator::get().devices().pools()) pool->observation().mark_step();
}

/// Of each device. Empty until CUDA has started. It is cheap enough to ask after every step.
std::vector<Bytes> live_bytes() {
  std::vector<Bytes> sizes;
  if (in_forked_child()) return sizes;
  for (Pool* pool : Allocator::get().devices().pools()) sizes.push_back(pool->live_bytes());
  return sizes;
}

Bytes workspace_bytes(int device) {
  Bytes size = 0;
  for (const Address block : cublas_workspaces()) {
    for (const Home& part :
         Allocator::get().devices().pool(device).demotion().stretches_of(block)) {
      size += part.range.size;
    }
  }
  return size;
}

/// The start and end of each block that has been sent to another process.
std::vector<std::pair<std::uintptr_t, std::uintptr_t>> shared_blocks(int device) {
  std::vector<std::pair<std::uintptr_t, std::uintptr_t>> blocks;
  for (const Range block : Allocator::get().devices().pool(device).exports().shared_blocks()) {
    blocks.emplace_back(raw(block.start), raw(block.end()));
  }
  return blocks;
}

/// Tries each ability for real, because drivers have been known to advertise what then fails.
py::dict examine(int device) {
  std::string trouble;
  Pool pool(open_cuda_device(device), {},
            {.warn = [&](const std::string& text) { trouble = text; }});
  Driver& driver = pool.driver();
  const DeviceTraits& traits = driver.traits();
  const Address block = pool.allocate({kMiB}).block.start;
  bool exports = false;
  if (trouble.empty() && traits.can_export_pages) {
    const Share share = pool.exports().share(block).value_or(Share{});
    exports =
        driver.attempt([&] { std::ignore = pool.exports().descriptor_of(share.pages.at(0)); });
  }
  const bool fences = driver.attempt([&] { wait_for(driver, Stream{}); });
  return py::dict("capacity"_a = traits.capacity, "granularity"_a = traits.granularity,
                  "virtual_memory"_a = trouble.empty(), "fences"_a = fences,
                  "exports_pages"_a = exports, "host_pages"_a = !trouble_with_host_pages(driver));
}

}  // namespace

void bind_cuda(py::module_& module) {
  bind_installing(module);
  bind_libraries(module);
  Allocator::get().devices().set_runtime(python_runtime());
  Allocator::get().set_share_runtime(python_share_runtime());
  module.def("configure", [](const py::dict& given) {
    const SettingsChange change = change_from(given);
    const py::gil_scoped_release released;
    Allocator::get().configure(change);
  });
  module.def("guard", [](int device) { return Allocator::get().devices().guard(device); });
  module.def("current_stream", [](c10::DeviceIndex device) {
    return in_forked_child() ? 0 : raw(Allocator::get().devices().stream_if_started(device));
  });
  module.def("shut_down", &shut_down, ReleaseGil());
  module.def("is_started", [] { return Allocator::get().initialized(); });
  module.def("use_pinned_pool", &use_pinned_pool);
  module.def("trace_to", &trace_to, ReleaseGil());
  module.def("mark_step", &mark_step, ReleaseGil());
  module.def("live_bytes", &live_bytes);
  module.def("workspace_bytes", &workspace_bytes, ReleaseGil());
  module.def("shared_blocks", &shared_blocks, ReleaseGil());
  module.def("driver_version", &cuda_driver_version);
  module.def("examine", &examine, "device"_a);
  module.def("replay",
             [](const Trace& trace, int device, const py::dict& given, const Progress& progress) {
               const Settings settings = with_change({}, given);
               const py::gil_scoped_release released;
               return replay(trace, open_cuda_device(device), settings, {progress});
             });
}

}  // namespace torch_pool
