#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <vector>

#include "base/hash.h"
#include "heap/block.h"

namespace torch_pool {

/// Blocks ordered by size and then position, for exact best fit.
///
/// Two levels of bitmaps find the first bin that has blocks. A bin spans 3% in size, so it seldom
/// holds more than one; it is a treap, so that a million equal blocks stay cheap too.
class SizeIndex {
 public:
  [[nodiscard]] bool empty() const { return rows_ == 0; }

  void insert(Block& block) {
    const unsigned bin = bin_of(block.size);
    block.bin = static_cast<std::uint16_t>(bin);
    block.left = block.right = nullptr;
    if (roots_[bin] != nullptr) {
      insert_below(&roots_[bin], block);
      return;
    }
    roots_[bin] = &block;
    columns_[bin / kColumns] |= 1U << (bin % kColumns);
    rows_ |= std::uint64_t{1} << (bin / kColumns);
  }

  /// The block's position and size must be what they were when it was inserted.
  void erase(Block& block) {
    const unsigned bin = block.bin;
    Block** link = &roots_[bin];
    while (*link != &block) link = precedes(block, **link) ? &(*link)->left : &(*link)->right;
    join(link, block.left, block.right);
    if (roots_[bin] != nullptr) return;
    columns_[bin / kColumns] &= ~(1U << (bin % kColumns));
    if (columns_[bin / kColumns] == 0) rows_ &= ~(std::uint64_t{1} << (bin / kColumns));
  }

  /// The smallest block of at least `size`, lowest position first, or null.
  [[nodiscard]] Block* best_fit(Bytes size) const { return first_from(size, 0); }

  /// The block that follows one of this index, or null.
  [[nodiscard]] Block* after(const Block& block) const {
    return first_from(block.size, block.position + 1);
  }

  /// Appends the blocks of at least `size`, in order.
  ///
  /// So that a miss costs about the same however many blocks there are, it may say how many bytes
  /// are `enough`. It then gets that much of each power of two of sizes, or a few dozen blocks if
  /// that is more.
  void list(Bytes size, std::vector<Block*>& blocks, Bytes enough = kUnlimited) const {
    constexpr std::size_t kLeastListed = 64;
    for (Block* at = best_fit(size); at != nullptr;) {
      const Bytes next_power = 2 * std::bit_floor(at->size);
      Bytes listed = 0;
      for (std::size_t count = 1; at != nullptr && at->size < next_power; ++count) {
        listed += blocks.emplace_back(at)->size;
        at = count >= kLeastListed && listed >= enough ? best_fit(next_power) : after(*at);
      }
    }
  }

 private:
  static constexpr unsigned kColumnBits = 5;
  static constexpr unsigned kColumns = 1U << kColumnBits;
  static constexpr unsigned kRows = 34;  // Sizes from 128 TiB up share the last bin.

  static unsigned bin_of(Bytes size) {
    const Bytes units = size / kAlignment;
    const auto shift = static_cast<unsigned>(std::bit_width(units >> (kColumnBits + 1)));
    return std::min((shift * kColumns) + static_cast<unsigned>(units >> shift),
                    (kRows * kColumns) - 1);
  }

  static bool precedes(const Block& block, Bytes size, Bytes position) {
    return block.size != size ? block.size < size : block.position < position;
  }
  static bool precedes(const Block& a, const Block& b) { return precedes(a, b.size, b.position); }

  static std::uint64_t priority(const Block& block) {
    const std::uint64_t mixed = scattered(block.position);
    return (mixed ^ (mixed >> 32U)) * 0xD6E8FEB86659FD93ULL;
  }

  static void insert_below(Block** link, Block& block) {
    const std::uint64_t rank = priority(block);
    while (*link != nullptr && priority(**link) > rank) {
      link = precedes(block, **link) ? &(*link)->left : &(*link)->right;
    }
    // The subtree that hung here is dealt out to the two sides of the new block.
    Block** low = &block.left;
    Block** high = &block.right;
    for (Block* rest = *link; rest != nullptr;) {
      if (precedes(*rest, block)) {
        *low = rest;
        low = &rest->right;
        rest = *low;
      } else {
        *high = rest;
        high = &rest->left;
        rest = *high;
      }
    }
    *low = *high = nullptr;
    *link = &block;
  }

  /// Hangs at `link` the union of two treaps, where all of `low` precedes all of `high`.
  static void join(Block** link, Block* low, Block* high) {
    while (low != nullptr && high != nullptr) {
      if (priority(*low) > priority(*high)) {
        *link = low;
        link = &low->right;
        low = *link;
      } else {
        *link = high;
        link = &high->left;
        high = *link;
      }
    }
    *link = low != nullptr ? low : high;
  }

  [[nodiscard]] Block* first_from(Bytes size, Bytes position) const {
    const unsigned bin = bin_of(size);
    Block* best = nullptr;
    for (Block* block = roots_[bin]; block != nullptr;) {
      if (precedes(*block, size, position)) {
        block = block->right;
      } else {
        best = block;
        block = block->left;
      }
    }
    return best != nullptr ? best : first_above(bin);
  }

  [[nodiscard]] Block* first_above(unsigned bin) const {
    unsigned row = bin / kColumns;
    std::uint32_t columns = columns_[row] & (~1U << (bin % kColumns));
    if (columns == 0) {
      const std::uint64_t rows = rows_ & (~std::uint64_t{1} << row);
      if (rows == 0) return nullptr;
      row = static_cast<unsigned>(std::countr_zero(rows));
      columns = columns_[row];
    }
    Block* block = roots_[(row * kColumns) + static_cast<unsigned>(std::countr_zero(columns))];
    while (block->left != nullptr) block = block->left;
    return block;
  }

  std::uint64_t rows_ = 0;
  std::array<std::uint32_t, kRows> columns_{};
  std::array<Block*, std::size_t{kRows} * kColumns> roots_{};
};

}  // namespace torch_pool
