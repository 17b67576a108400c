// Drives whichever allocator PyTorch has through `c10`, with no Python in between.

#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGuard.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <chrono>
#include <random>

#include "trace/trace.h"

namespace torch_pool {
namespace {

namespace caching = c10::cuda::CUDACachingAllocator;
using Clock = std::chrono::steady_clock;

constexpr std::size_t kEventsPerSample = 128;

double nanoseconds_each(Clock::time_point start, std::size_t count) {
  return std::chrono::duration<double, std::nano>(Clock::now() - start).count() /
         static_cast<double>(count);
}

/// Nanoseconds for each allocation or free, one sample for every 128 of them.
std::vector<double> replay(const Trace& trace) {
  static std::vector<c10::cuda::CUDAStream> streams{c10::cuda::getDefaultCUDAStream()};
  while (streams.size() < trace.streams) streams.push_back(c10::cuda::getStreamFromPool());
  caching::CUDAAllocator& allocator = *caching::get();
  std::vector<c10::DataPtr> pointers(trace.allocations);
  std::vector<double> samples;
  std::size_t count = 0;
  Clock::time_point start = Clock::now();
  for (const TraceEvent& event : trace.events) {
    c10::DataPtr& pointer = pointers[event.allocation];
    if (event.kind == TraceEvent::Kind::use) {
      allocator.recordStream(pointer, streams[event.stream]);
    } else if (event.kind == TraceEvent::Kind::step) {
      const Clock::time_point paused = Clock::now();
      c10::cuda::device_synchronize();
      start += Clock::now() - paused;
    } else {
      if (event.kind == TraceEvent::Kind::free) {
        pointer.clear();
      } else if (event.stream == 0) {
        pointer = allocator.allocate(event.size);
      } else {
        const c10::cuda::CUDAStreamGuard guard(streams[event.stream]);
        pointer = allocator.allocate(event.size);
      }
      if (++count % kEventsPerSample != 0) continue;
      samples.push_back(nanoseconds_each(start, kEventsPerSample));
      start = Clock::now();
    }
  }
  return samples;
}

/// Nanoseconds for each allocation or free of 1,000 blocks, scattered among `live` others.
double churn(std::size_t live) {
  constexpr std::size_t kChurned = 1000;
  constexpr std::size_t kRounds = 200;
  caching::CUDAAllocator& allocator = *caching::get();
  std::mt19937_64 random(live);
  const auto size_of = [](std::size_t index) { return 512 * (1 + (index % 4)); };
  std::vector<c10::DataPtr> pointers(live);
  for (std::size_t index = 0; index < live; ++index) {
    pointers[index] = allocator.allocate(size_of(index));
  }
  std::vector<std::size_t> chosen(kChurned);
  for (std::size_t at = 0; at < kChurned; ++at) {
    chosen[at] = (at * (live / kChurned)) + (random() % (live / kChurned));
  }
  const Clock::time_point start = Clock::now();
  for (std::size_t round = 0; round < kRounds; ++round) {
    for (const std::size_t index : chosen) pointers[index].clear();
    for (const std::size_t index : chosen) pointers[index] = allocator.allocate(size_of(index));
  }
  return nanoseconds_each(start, 2 * kChurned * kRounds);
}

}  // namespace
}  // namespace torch_pool

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
  namespace py = pybind11;
  using torch_pool::Trace;
  py::class_<Trace>(module, "Trace", py::module_local())
      .def(py::init(&torch_pool::parse_trace))
      .def_readonly("peak_live", &Trace::peak_live)
      .def("replay", &torch_pool::replay);
  module.def("churn", &torch_pool::churn);
}
