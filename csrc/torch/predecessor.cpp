#include "torch/predecessor.h"

#include <c10/util/ScopeExit.h>

#include <algorithm>

#include "gate/release.h"

namespace torch_pool {
namespace {

using DeviceStats = Predecessor::DeviceStats;
using c10::CachingAllocator::Stat;

constexpr std::array kTallies{
    &DeviceStats::allocation,      &DeviceStats::segment,
    &DeviceStats::active,          &DeviceStats::inactive_split,
    &DeviceStats::allocated_bytes, &DeviceStats::reserved_bytes,
    &DeviceStats::active_bytes,    &DeviceStats::inactive_split_bytes,
    &DeviceStats::requested_bytes,
};
constexpr std::array kCounters{
    &DeviceStats::num_alloc_retries,    &DeviceStats::num_ooms,
    &DeviceStats::num_sync_all_streams, &DeviceStats::num_device_alloc,
    &DeviceStats::num_device_free,
};

constexpr std::array kTalliesOfUsedBytes{&DeviceStats::allocated_bytes, &DeviceStats::active_bytes,
                                         &DeviceStats::requested_bytes};

/// Small gaps nearly always exist, and a hit in the pool is several times faster than one in them.
constexpr Bytes kSmallGapsWorthUsing = 16 * kMiB;

// The two peaks need not have come at once, so they do not add up. The sums are taken at each
// change of the stock allocator's figures, so none of them is missed.
void add(Stat& own, const Stat& stock, std::int64_t earlier_peak) {
  own = {own.current + stock.current,
         std::max({own.peak + stock.current, stock.peak, earlier_peak}),
         own.allocated + stock.allocated, own.freed + stock.freed};
}

Bytes held_in(const DeviceStats& stats) {
  return static_cast<Bytes>(stats.reserved_bytes.front().current);
}

}  // namespace

void Predecessor::prepare(caching::CUDAAllocator& stock) {
  TORCH_CHECK(stock.name() == "native", "torch_pool cannot be enabled: this process has used CUDA",
              " with the '", stock.name(), "' allocator, and only PyTorch's default one can be",
              " followed safely. Call torch_pool.enable() before anything uses CUDA.");
  // It does not say whether a capture is under way, but then it does not drain its streams.
  const c10::DeviceIndex count = c10::cuda::device_count();
  std::vector<std::int64_t> drains;
  drains.reserve(static_cast<unsigned char>(count));
  for (Device device = 0; device < count; ++device) {
    drains.push_back(stock.getDeviceStats(device).num_sync_all_streams);
  }
  stock.emptyCache(kMainPool);
  for (Device device = 0; device < count; ++device) {
    TORCH_CHECK(stock.getDeviceStats(device).num_sync_all_streams >
                    drains.at(static_cast<unsigned char>(device)),
                "torch_pool cannot be enabled while a CUDA graph is being captured or a MemPool is",
                " in use. Call torch_pool.enable() before or after that.");
  }
}

Predecessor::Predecessor(caching::CUDAAllocator& stock, Devices& devices)
    : stock_(stock),
      devices_(devices),
      pools_(stock, devices),
      gaps_(devices.pools().size()),
      combined_(devices.pools().size()) {
  // Some old tensors are freed without passing through torch_pool.
  stock_.attachAllocatorTraceTracker([this](const caching::TraceEntry& entry) {
    gaps_.at(static_cast<unsigned char>(entry.device_)).follow(entry);
    has_changed_ = true;
  });
  look();
}

void Predecessor::look() {
  const std::scoped_lock lock(mutex_);
  has_changed_ = false;
  for (Pool* pool : devices_.pools()) {
    const Device device = device_of(*pool);
    Combined& combined = combined_.at(static_cast<unsigned char>(device));
    combined.both = add_up(device);
    combined.stock = stock_.getDeviceStats(device);
    pool->set_inherited(held_in(combined.stock));
  }
}

DeviceStats Predecessor::add_up(Device device) {
  const Combined& combined = combined_.at(static_cast<unsigned char>(device));
  Pool& pool = devices_.pool(device);
  const auto [peak, live] = pool.observation().take_recent_peak(Ledger::Reader::late_enable);
  DeviceStats sum = to_torch(pool.stats());
  // Only the pool's peak since the last look came together with the stock allocator's figures.
  for (const auto tally : kTalliesOfUsedBytes) {
    Stat& all = (sum.*tally).front();
    all.peak = std::min(all.peak, all.current + static_cast<std::int64_t>(peak - live));
  }
  for (const auto tally : kTallies) {
    for (std::size_t type = 0; type < (sum.*tally).size(); ++type) {
      add((sum.*tally).at(type), (combined.stock.*tally).at(type),
          (combined.both.*tally).at(type).peak);
    }
  }
  for (const auto counter : kCounters) sum.*counter += combined.stock.*counter;
#if TP_TORCH_AT_LEAST(13)
  sum.reserved_bytes_by_private_pools.insert(combined.stock.reserved_bytes_by_private_pools.begin(),
                                             combined.stock.reserved_bytes_by_private_pools.end());
#endif
  return sum;
}

DeviceStats Predecessor::stats(Device device) {
  std::ignore = devices_.pool(device);  // It checks the number.
  look();
  const std::scoped_lock lock(mutex_);
  return combined_.at(static_cast<unsigned char>(device)).both = add_up(device);
}

void Predecessor::reset_peaks(Device device) {
  const std::scoped_lock lock(mutex_);
  stock_.resetPeakStats(device);
  combined_.at(static_cast<unsigned char>(device)) = {stock_.getDeviceStats(device), {}};
}

bool Predecessor::empty_cache(c10::MempoolId_t id) {
  if (pools_.has_open_route()) return false;
  const auto held = [&] {
    Bytes total = 0;
    for (Pool* pool : devices_.pools()) total += held_in(stock_.getDeviceStats(device_of(*pool)));
    return total;
  };
  const Bytes before = held();
  stock_.emptyCache(id);
  look();
  return held() < before;
}

void* Predecessor::allocate_if_routed(Device device, cudaStream_t stream, std::size_t size) {
  if (!pools_.routes_to_stock(device, stream)) return nullptr;
  try {
    return stock_.raw_alloc_with_stream(size, stream);
  } catch (const c10::OutOfMemoryError&) {
    devices_.pool(device).trim({devices_.stream_named(device, stream)});
    return stock_.raw_alloc_with_stream(size, stream);
  }
}

StockGaps& Predecessor::current_gaps(Device device) {
  StockGaps& gaps = gaps_.at(static_cast<unsigned char>(device));
  if (gaps.is_outdated()) gaps.read(stock_, device);
  return gaps;
}

bool Predecessor::has_gaps_for(Device device, Bytes size) {
  const bool is_small = size_class_of(size) == SizeClass::small;
  return current_gaps(device).total_for(size) >= (is_small ? kSmallGapsWorthUsing : size);
}

void* Predecessor::allocate_in_gap(Device device, const Request& request, Bytes below) {
  cudaStream_t stream = handle_of(request.caller.stream);
  if (request.region != nullptr || pools_.is_routed(device, stream)) return nullptr;
  if (!current_gaps(device).fits(request, below)) return nullptr;
  try {
    return stock_.raw_alloc_with_stream(request.size, stream);
  } catch (const c10::OutOfMemoryError&) {
    return nullptr;  // Another thread took the gap, or an option such as `max_split_size` forbids
                     // it.
  }
}

void Predecessor::record_stream(const c10::DataPtr& pointer, c10::cuda::CUDAStream stream) {
  // It ignores a pointer with any deleter but its own.
  c10::DataPtr borrowed(pointer.get(), pointer.get_context(), stock_.raw_deleter(),
                        pointer.device());
  const auto give_back = c10::make_scope_exit([&] { std::ignore = borrowed.release_context(); });
  stock_.recordStream(borrowed, stream);
}

void Predecessor::add_to(caching::SnapshotInfo& info, c10::MempoolId_t id, bool include_traces) {
  const caching::SnapshotInfo old = stock_.snapshot(id, include_traces);
  info.segments.insert(info.segments.end(), old.segments.begin(), old.segments.end());
  const std::size_t traced = std::min(info.device_traces.size(), old.device_traces.size());
  for (std::size_t device = 0; device < traced; ++device) {
    auto& trace = info.device_traces[device];
    trace.insert(trace.end(), old.device_traces[device].begin(), old.device_traces[device].end());
    std::ranges::stable_sort(trace, {}, [](const auto& entry) { return entry.time_.t_; });
  }
}

}  // namespace torch_pool
