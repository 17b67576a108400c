// Drives whichever allocator PyTorch has through `c10`, with no Python in between.

#include <ATen/core/CachingHostAllocator.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGuard.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <barrier>
#include <future>
#include <random>

#include "stopwatch.h"
#include "trace/trace.h"

namespace torch_pool {
namespace {

namespace caching = c10::cuda::CUDACachingAllocator;

/// Nanoseconds for each allocation or free, one sample for every `stretch` of them.
std::vector<double> replay(const Trace& trace, std::size_t stretch) {
  static std::vector<c10::cuda::CUDAStream> streams{c10::cuda::getDefaultCUDAStream()};
  while (streams.size() < trace.streams) streams.push_back(c10::cuda::getStreamFromPool());
  caching::CUDAAllocator& allocator = *caching::get();
  std::vector<c10::DataPtr> pointers(trace.allocations);
  std::vector<double> samples;
  std::size_t count = 0;
  Stopwatch watch;
  for (const TraceEvent& event : trace.events) {
    c10::DataPtr& pointer = pointers[event.allocation];
    if (event.kind == TraceEvent::Kind::use) {
      allocator.recordStream(pointer, streams[event.stream]);
    } else if (event.kind == TraceEvent::Kind::empty_cache) {
      allocator.emptyCache({0, 0});
    } else if (event.kind == TraceEvent::Kind::step) {
      const Stopwatch paused;
      c10::cuda::device_synchronize();
      watch.start += Stopwatch::Clock::now() - paused.start;
    } else {
      if (event.kind == TraceEvent::Kind::free) {
        pointer.clear();
      } else if (event.stream == 0) {
        pointer = allocator.allocate(event.size);
      } else {
        const c10::cuda::CUDAStreamGuard guard(streams[event.stream]);
        pointer = allocator.allocate(event.size);
      }
      if (++count % stretch != 0) continue;
      samples.push_back(watch.nanoseconds_each(stretch));
      watch = {};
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
  const Stopwatch watch;
  for (std::size_t round = 0; round < kRounds; ++round) {
    for (const std::size_t index : chosen) pointers[index].clear();
    for (const std::size_t index : chosen) pointers[index] = allocator.allocate(size_of(index));
  }
  return watch.nanoseconds_each(2 * kChurned * kRounds);
}

/// Threads allocate and free at once. Returns the nanoseconds of wall time for each call, and the
/// time of every call in a second pass.
std::pair<double, std::vector<double>> contend(std::ptrdiff_t threads) {
  constexpr std::size_t kCalls = 20'000;
  std::barrier together(threads);
  const auto work = [&](std::uint64_t seed) {
    const c10::cuda::CUDAGuard on_device(0);
    std::mt19937_64 random(seed);
    std::vector<c10::DataPtr> pointers(32);
    const auto call = [&] {
      c10::DataPtr& pointer = pointers[random() % pointers.size()];
      pointer = pointer ? c10::DataPtr() : caching::get()->allocate(Bytes{512} << (random() % 14));
    };
    for (std::size_t done = 0; done < kCalls; ++done) call();
    together.arrive_and_wait();
    const Stopwatch all;
    for (std::size_t done = 0; done < kCalls; ++done) call();
    together.arrive_and_wait();
    const double each = all.nanoseconds_each(kCalls * static_cast<std::size_t>(threads));
    std::vector<double> times(kCalls);
    for (double& time : times) {
      const Stopwatch one;
      call();
      time = one.nanoseconds_each(1);
    }
    return std::pair{each, times};
  };
  std::vector<std::future<std::pair<double, std::vector<double>>>> running;
  while (std::ssize(running) < threads) {
    running.push_back(std::async(std::launch::async, work, running.size()));
  }
  std::pair<double, std::vector<double>> result;
  for (auto& thread : running) {
    const auto [each, times] = thread.get();
    result.first = std::max(result.first, each);
    result.second.insert(result.second.end(), times.begin(), times.end());
  }
  return result;
}

/// Nanoseconds for each allocation or free of pinned memory, of 4 KiB to 8 MiB.
double pinned_hit(bool records_a_copy) {
  constexpr std::size_t kBlocks = 12;
  constexpr std::size_t kPasses = 3000;
  at::HostAllocator& allocator = *at::getHostAllocator(at::kCUDA);
  std::array<c10::DataPtr, kBlocks> pointers;
  Stopwatch watch;
  for (std::size_t pass = 0; pass < 2 * kPasses; ++pass) {
    if (pass == kPasses) watch = {};
    for (std::size_t at = 0; at < kBlocks; ++at)
      pointers.at(at) = allocator.allocate(Bytes{4096} << at);
    for (c10::DataPtr& pointer : pointers) {
      if (records_a_copy) {
        allocator.record_event(pointer.get(), pointer.get_context(),
                               c10::cuda::getCurrentCUDAStream());
      }
      pointer.clear();
    }
  }
  return watch.nanoseconds_each(2 * kBlocks * kPasses);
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
  module.def("contend", &torch_pool::contend);
  module.def("pinned_hit", &torch_pool::pinned_hit);
}
