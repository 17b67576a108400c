#pragma once

#include <algorithm>
#include <functional>
#include <map>
#include <vector>

#include "base/slab.h"
#include "heap/block.h"
#include "heap/size_index.h"

namespace torch_pool {

/// The free blocks that one stream may reuse at once.
struct Lane {
  Stream stream{};
  SizeIndex blocks;
};

inline Stream stream_of(const Block& block) { return block.lane->stream; }

/// Splits ranges of addresses into blocks, and merges them again. Not thread-safe.
///
/// Free neighbours merge when one stream owns both. A reference to a block stays valid until the
/// block is merged into the one before it. A method that takes `enough` looks only at the blocks
/// that `SizeIndex::list` gives for it.
class Heap {
 public:
  Heap() = default;
  Heap(const Heap&) = delete;
  Heap& operator=(const Heap&) = delete;

  /// The smallest free block of `stream` with at least `size` bytes, or null.
  [[nodiscard]] Block* best_fit(Bytes size, Stream stream) {
    return lane(stream).blocks.best_fit(size);
  }

  /// Makes the first `size` bytes of a free block live. The rest stays free.
  void take(Block& block, Bytes size) {
    block.lane->blocks.erase(block);
    if (block.size > size) block.lane->blocks.insert(cut(block, size));
    block.state = BlockState::live;
  }

  /// Frees a live or pending block, whose `epoch` the caller has set. Returns the merged block.
  Block& give_back(Block& block) {
    block.state = BlockState::free;
    Block* merged = &block;
    if (joins(block.before, block)) {
      merged = block.before;
      merged->lane->blocks.erase(*merged);
      absorb_next(*merged);
    }
    if (joins(merged->after, *merged)) {
      merged->lane->blocks.erase(*merged->after);
      absorb_next(*merged);
    }
    merged->lane->blocks.insert(*merged);
    return *merged;
  }

  /// Hands a live or pending block to another stream.
  void reassign(Block& block, Stream stream) { block.lane = &lane(stream); }

  /// Adds a range with no memory behind it, as one hole.
  Block& add_hole(Range range);
  /// Adds a range that is backed already, as one free block.
  Block& add_segment(Range range, Stream stream);
  /// Forgets a range that consists of one free block or one hole.
  void remove_range(Block& whole);

  /// Sets `part` of a free block or a hole aside, where no search finds it and nothing merges with
  /// it. `block` keeps whatever lies below the part.
  Block& withdraw(Block& block, Range part);
  /// Withdraws the free blocks and holes from `first` up to `end`. Returns them.
  std::vector<Block*> withdraw_run(Block& first, Address end);
  /// Undoes `withdraw`.
  void restore(Block& withdrawn);
  /// Turns a withdrawn block into a hole.
  void hollow(Block& withdrawn);
  /// Turns a withdrawn run into one free block of `stream`. The caller has backed the holes, with
  /// memory that is idle after `epoch`.
  Block& fuse(Block& first, Address end, Stream stream, Epoch epoch);

  /// Cuts a withdrawn block after `size` bytes, and returns the rest.
  Block& split_withdrawn(Block& withdrawn, Bytes size) { return cut(withdrawn, size); }
  /// For a block that is in no index. `revive`, `hollow`, or `reassign` and `give_back` end it.
  void set_aside(Block& block) {
    block.state = BlockState::aside;
    block.lane = &holes_;
  }
  void revive(Block& block, BlockState state, Stream stream) {
    block.state = state;
    reassign(block, stream);
  }

  /// Turns `part` of a free block into a hole. `block` keeps whatever lies below the part.
  void punch(Block& block, Range part) { hollow(withdraw(block, part)); }

  /// Makes `part` of a free block live, and returns it.
  Block& take_part(Block& block, Range part);

  /// Clears the epoch of each hole whose fence has passed, and merges neighbours that agree.
  void merge_clean_holes(Epoch passed, Bytes enough = kUnlimited);

  /// Gives to `stream` every stretch of two or more free neighbours that are all `eligible`.
  void join_free_neighbours(Stream stream, const std::function<bool(const Block&)>& eligible,
                            Bytes enough = kUnlimited);

  /// Forgets the streams that own no block. Linear time.
  void drop_unused_lanes();

  [[nodiscard]] const std::map<Stream, Lane>& lanes() const { return lanes_; }
  [[nodiscard]] std::vector<Block*> holes(Bytes enough = kUnlimited) const;
  /// The free blocks of every stream that have at least `size` bytes.
  [[nodiscard]] std::vector<Block*> free_blocks(Bytes size = 0, Bytes enough = kUnlimited) const;
  [[nodiscard]] bool has_free_blocks_besides(Stream stream) const;
  [[nodiscard]] std::size_t streams_with_free_blocks() const;
  /// The free block that contains `range`, or null. Linear in the free blocks that are that large.
  [[nodiscard]] Block* free_block_around(Range range) const;

  /// The first block of each range, by address.
  [[nodiscard]] const std::map<Address, Block*>& ranges() const { return ranges_; }
  /// The longest runs of addresses that have no hole, by address. Linear time.
  [[nodiscard]] std::vector<Range> backed_stretches() const;
  /// The block that contains `address`, or null. Linear in the blocks of its range.
  [[nodiscard]] Block* block_at(Address address) const;

  /// Calls `visit` for every block, in order of address.
  template <typename Visit>
  void for_each_block(const Visit& visit) const {
    for (const auto& [start, first] : ranges_) {
      for (Block* block = first; block != nullptr; block = block->after) visit(*block);
    }
  }

  /// Recounts everything from the blocks themselves. Linear time.
  void check_invariants() const;

 private:
  Lane& lane(Stream stream) {
    if (recent_ == nullptr || recent_->stream != stream) [[unlikely]] {
      recent_ = &find_or_add_lane(stream);
    }
    return *recent_;
  }

  static bool joins(const Block* neighbour, const Block& block) {
    return neighbour != nullptr && neighbour->is_free() && neighbour->lane == block.lane;
  }

  /// Shortens an unindexed block to `size`. Returns the rest, which is not indexed either.
  Block& cut(Block& block, Bytes size) {
    Block& rest = records_.take();
    rest.address = block.address + size;
    rest.position = block.position + size;
    rest.size = block.size - size;
    rest.before = &block;
    rest.after = block.after;
    rest.lane = block.lane;
    rest.state = block.state;
    rest.epoch = block.epoch;
    rest.heap = this;
    if (block.after != nullptr) block.after->before = &rest;
    block.after = &rest;
    block.size = size;
    return rest;
  }

  /// Neither block may be indexed.
  void absorb_next(Block& block) {
    Block& next = *block.after;
    block.size += next.size;
    block.epoch = std::max(block.epoch, next.epoch);
    block.after = next.after;
    if (next.after != nullptr) next.after->before = &block;
    records_.give_back(next);
  }

  [[gnu::noinline]] Lane& find_or_add_lane(Stream stream);
  Block& add_range(Range range, BlockState state, Lane& lane);
  /// Cuts a free block or a hole so that `part` is a block of its own, which is returned unindexed.
  Block& isolate(Block& block, Range part);

  Lane* recent_ = nullptr;
  Slab<Block> records_;
  std::map<Stream, Lane> lanes_;
  std::size_t lanes_kept_ = 0;  ///< By the last `drop_unused_lanes`.
  std::map<Address, Block*> ranges_;
  Lane holes_;
  Bytes next_position_ = 0;
};

}  // namespace torch_pool
