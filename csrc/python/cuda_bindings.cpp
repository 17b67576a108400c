// The parts of the extension module that need a CUDA build of PyTorch.

#include "base/process.h"
#include "driver/cuda_driver.h"
#include "python/bindings.h"
#include "torch/allocator.h"
#include "torch/fork_safe_pinned.h"
#include "trace/replay.h"

namespace py = pybind11;
using namespace pybind11::literals;

namespace torch_pool {
namespace {

std::shared_ptr<caching::CUDAAllocator> allocator() {
  // PyTorch checks a `backend:` option against whichever allocator is in place when it first reads
  // its options, so that has to happen before the swap.
  std::ignore = allocator_options();
  return {&Allocator::get(), [](caching::CUDAAllocator* /*never destroyed*/) {}};
}

void finish_install() {
  // `torch.accelerator` looks in a second registry, where later releases put theirs at priority 1.
  c10::SetAllocator(c10::kCUDA, &Allocator::get(), 2);
  make_pinned_memory_fork_safe();
}

py::dict stats(int device) {
  if (in_forked_child()) throw Error("a forked child cannot read its parent's CUDA statistics");
  Stats stats;
  if (Allocator::get().initialized()) {
    const py::gil_scoped_release unlocked;
    stats = Allocator::get().devices().pool(device).survey();
  }
  return to_python(stats);
}

/// Tries each ability for real, because drivers have been known to advertise what then fails.
py::dict examine(int device) {
  std::string trouble;
  Pool pool(open_cuda_device(device), {},
            {.warn = [&](const std::string& text) { trouble = text; }});
  const DeviceTraits& traits = pool.driver().traits();
  const Address block = pool.allocate({kMiB}).block.start;
  bool exports = false;
  if (trouble.empty() && traits.can_export_pages) {
    const std::uint64_t serial = pool.share(block).value_or(Share{}).serial;
    exports = attempt([&] { std::ignore = pool.export_pages(block, serial, 0, 1); });
  }
  const bool fences =
      attempt([&] { Event(pool.driver(), pool.driver().record_fence()).host_wait(); });
  return py::dict("capacity"_a = traits.capacity, "granularity"_a = traits.granularity,
                  "virtual_memory"_a = trouble.empty(), "fences"_a = fences,
                  "exports_pages"_a = exports);
}

}  // namespace

void bind_cuda(py::module_& module) {
  module.def("allocator", &allocator);
  module.def("finish_install", &finish_install);
  module.def(
      "configure", [](const Settings& settings) { Allocator::get().devices().configure(settings); },
      ReleaseGil());
  module.def("stats", &stats, "device"_a);
  module.def("exchange_plain", [](bool plain) {
    return Allocator::exchange_backing(plain ? Backing::plain : Backing::paged) == Backing::plain;
  });
  module.def("driver_version", &cuda_driver_version);
  module.def("capacity", [](int device) { return open_cuda_device(device)->traits().capacity; });
  module.def("examine", &examine, "device"_a);
  module.def(
      "replay",
      [](const Trace& trace, int device, const Settings& settings, std::optional<Bytes> limit) {
        return replay(trace, open_cuda_device(device), settings, limit.value_or(kUnlimited));
      },
      "trace"_a, "device"_a, "settings"_a, "limit"_a, ReleaseGil());
}

}  // namespace torch_pool
