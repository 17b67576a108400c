#pragma once

#include <array>
#include <memory>
#include <mutex>

#include "arena/request.h"
#include "torch/convert.h"

namespace torch_pool {

/// Knows the free blocks inside the stock allocator's segments on one device. Safe from any thread.
///
/// The stock allocator has no call that fails on a miss, where it would make a new segment. So this
/// keeps a copy of its layout, which tells beforehand whether a request would be a hit.
class StockGaps {
 public:
  /// Whether the copy must be made again before it finds any gap.
  [[nodiscard]] bool is_outdated() const { return is_outdated_; }
  /// Makes the copy from the stock allocator's segments.
  void read(caching::CUDAAllocator& stock, c10::DeviceIndex device);
  /// Follows one entry of the stock allocator's trace. It runs under that allocator's lock.
  void follow(const caching::TraceEntry& entry);

  /// The free bytes among the segments that serve requests of this size. Takes no lock.
  [[nodiscard]] Bytes total_for(Bytes size) const { return totals_.at(index_of(size)); }
  /// Whether the stock allocator would put the request in a gap smaller than `below`. A segment
  /// that is wholly free is left alone, because it can go back to the device.
  [[nodiscard]] bool fits(const Request& request, Bytes below);

 private:
  using Heaps = std::array<Heap, 2>;

  static std::size_t index_of(Bytes size) { return static_cast<std::size_t>(size_class_of(size)); }
  /// False if the entry does not agree with the copy.
  [[nodiscard]] bool apply(const caching::TraceEntry& entry);

  std::atomic<bool> is_outdated_{true};
  std::array<std::atomic<Bytes>, 2> totals_{};
  std::mutex mutex_;  ///< For the members below.
  std::unique_ptr<Heaps> heaps_;
  bool has_mapped_pages_ = false;
  std::uint64_t entries_ = 0;
};

}  // namespace torch_pool
