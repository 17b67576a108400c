#pragma once

#include <array>
#include <bit>
#include <memory>

#include "heap/heap.h"
#include "ledger/stats.h"

namespace torch_pool {

/// Decides which pinned segment serves a request, and how large a new one is. Not thread-safe.
///
/// A copy may not cross from one pinned range into the next, so a segment is about as large as the
/// request that it was made for. Segments are grouped by the power of two that they reach. A later
/// request may split one of its own group or the next, so no block keeps more than four times its
/// size pinned. Requests of up to 1 MiB share small segments.
class PinnedHeaps {
 public:
  /// Direct reads and writes of files need large buffers to start on a page of the system.
  [[nodiscard]] static Bytes block_size(Bytes requested);

  /// A free block of at least `size`, or null.
  [[nodiscard]] Block* best_fit(Bytes size) const { return fit_up_to(size, group_of(size) + 1); }
  /// The same from a segment of any size, for a host that is full.
  [[nodiscard]] Block* any_fit(Bytes size) const { return fit_up_to(size, kGroups - 1); }
  [[nodiscard]] Bytes segment_size(Bytes size) const;
  /// Adds a segment that was made for a block of `size`.
  Block& add_segment(Range segment, Bytes size);

  [[nodiscard]] std::vector<Block*> idle_segments() const;
  /// Null if no segment contains `address`.
  [[nodiscard]] Block* block_at(Address address) const;

  template <typename Visit>
  void for_each_block(const Visit& visit) const {
    for (const auto& heap : heaps_) {
      if (heap) heap->for_each_block(visit);
    }
  }

 private:
  static constexpr std::size_t kGroups = 64;

  static std::size_t group_of(Bytes size) {
    return size_class_of(size) == SizeClass::small ? 0 : std::bit_width(size - 1);
  }

  [[nodiscard]] Block* fit_up_to(Bytes size, std::size_t last_group) const {
    for (std::size_t group = group_of(size); group <= last_group; ++group) {
      if (Block* block = heaps_[group] ? heaps_[group]->best_fit(size, Stream{}) : nullptr)
        return block;
    }
    return nullptr;
  }

  std::array<std::unique_ptr<Heap>, kGroups> heaps_;
};

}  // namespace torch_pool
