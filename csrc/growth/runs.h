#pragma once

#include <optional>

#include "heap/heap.h"

namespace torch_pool {

/// Which memory one request may use without breaking stream order. See Note [Epochs].
struct Reach {
  Stream stream{};
  Epoch passed = 0;
  /// The stream may take other streams' blocks up to this epoch. Empty if it may take none.
  std::optional<Epoch> foreign;
  Bytes enough = kUnlimited;  ///< Limits the search. See `SizeIndex::list`.

  [[nodiscard]] bool can_take(const Block& block) const {
    return block.is_free() && (stream_of(block) == stream || (foreign && block.epoch <= *foreign));
  }
  /// A hole whose old mapping may still be in use cannot be mapped again yet.
  [[nodiscard]] bool can_back(const Block& block) const {
    return block.is_hole() && block.epoch <= passed;
  }
  [[nodiscard]] bool can_use(const Block* block) const {
    return block != nullptr && (can_take(*block) || can_back(*block));
  }
};

/// A place for a request: free blocks and holes in a row, from the start of `first`.
struct Run {
  Block* first = nullptr;
  Bytes unbacked = 0;
};

/// The run with the fewest bytes to back, lowest position first.
std::optional<Run> cheapest_run(const Heap& heap, Bytes size, const Reach& reach);

/// A run that ends in its only hole with `margin` to spare, so that pages of any size can back it.
std::optional<Run> open_ended_run(const Heap& heap, Bytes size, Bytes margin, const Reach& reach);

}  // namespace torch_pool
