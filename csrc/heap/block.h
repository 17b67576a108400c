#pragma once

#include <cstdint>
#include <memory>

#include "base/units.h"

namespace torch_pool {

class Heap;
struct Lane;

/// Every block starts and ends at a multiple of this.
inline constexpr Bytes kAlignment = 512;

enum class BlockState : std::uint8_t {
  live,     ///< Handed out.
  pending,  ///< Freed, but other streams may still use it.
  free,     ///< Backed by memory, and ready for its own stream.
  hole,     ///< Addresses with no memory behind them.
  // A transaction has set these two aside, while it calls the driver without the lock.
  withdrawn_free,
  withdrawn_hole,
  aside,  ///< Addresses that keep their mappings while the pages are used elsewhere.
};

/// Whatever the heap's owner wants to keep beside a block. Most blocks have none.
struct Attachment {
  virtual ~Attachment() = default;
};

/// A piece of one range of a heap. The blocks of a range tile it.
struct Block {
  Address address{};
  Bytes size = 0;
  /// Its offset if the heap's ranges lay end to end, in the order in which they were added. Ties
  /// go by this and not by address, so that the ranks of a job choose alike.
  Bytes position = 0;
  Block* left = nullptr;  ///< Children in a `SizeIndex`, while free or a hole.
  Block* right = nullptr;
  Block* before = nullptr;  ///< Neighbours by address. Null at the ends of the range.
  Block* after = nullptr;
  Lane* lane = nullptr;  ///< The stream that owns it. All holes share one lane.
  BlockState state = BlockState::hole;
  std::uint16_t bin = 0;
  Epoch epoch = 0;  ///< Unless live: the fence after which no stream can still touch it.
  Bytes requested = 0;
  Heap* heap = nullptr;
  std::unique_ptr<Attachment> attachment;

  [[nodiscard]] Address end() const { return address + size; }
  [[nodiscard]] Range range() const { return {address, size}; }
  [[nodiscard]] bool is_free() const { return state == BlockState::free; }
  [[nodiscard]] bool is_hole() const { return state == BlockState::hole; }
  /// Live or pending.
  [[nodiscard]] bool is_used() const {
    return state == BlockState::live || state == BlockState::pending;
  }
  [[nodiscard]] bool is_backed() const {
    return !is_hole() && state != BlockState::withdrawn_hole && state != BlockState::aside;
  }
  [[nodiscard]] bool fills_its_range() const { return before == nullptr && after == nullptr; }
};

/// The addresses around a backed block, up to the nearest hole or end of its range on either side.
inline Range backed_stretch_around(const Block& block) {
  const Block* first = &block;
  const Block* last = &block;
  while (first->before != nullptr && first->before->is_backed()) first = first->before;
  while (last->after != nullptr && last->after->is_backed()) last = last->after;
  return {first->address, last->end() - first->address};
}

/// The blocks that overlap `range`, by address. `near` is any block of the same range of a heap.
inline std::vector<Block*> blocks_over(Range range, Block& near) {
  Block* block = &near;
  while (block->address > range.start) block = block->before;
  while (block->end() <= range.start) block = block->after;
  std::vector<Block*> blocks;
  for (; block != nullptr && block->address < range.end(); block = block->after) {
    blocks.push_back(block);
  }
  return blocks;
}

}  // namespace torch_pool
