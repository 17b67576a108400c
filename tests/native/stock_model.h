#pragma once

#include <map>
#include <set>

#include "base/units.h"

namespace torch_pool::testing {

/// What PyTorch's caching allocator holds for the same calls, on one stream.
class StockModel {
 public:
  using Id = std::uint64_t;

  explicit StockModel(Bytes capacity = kUnlimited) : capacity_(capacity) {}

  [[nodiscard]] Bytes held() const { return held_; }
  [[nodiscard]] std::uint64_t segments_made() const { return segments_made_; }

  /// Zero if it runs out of memory.
  Id allocate(Bytes requested) {
    const Bytes size = round_up(std::max<Bytes>(requested, 1), 512);
    const bool is_small = size <= kMiB;
    auto& idle = idle_[is_small];
    if (idle.lower_bound({size, 0}) == idle.end() && !add_segment(size, is_small)) return 0;
    const Id start = idle.extract(idle.lower_bound({size, 0})).value().second;
    Piece& piece = pieces_.at(start);
    if (const Bytes rest = piece.size - size; is_small ? rest > 0 : rest > kMiB) {
      pieces_[start + size] = {rest, piece.segment, is_small};
      idle.emplace(rest, start + size);
      piece.size = size;
    }
    piece.is_live = true;
    return start;
  }

  void free(Id id) {
    auto piece = pieces_.find(id);
    piece->second.is_live = false;
    auto& idle = idle_[piece->second.is_small];
    const auto is_idle_neighbour = [&](auto other) {
      return other != pieces_.end() && !other->second.is_live &&
             other->second.segment == piece->second.segment &&
             idle.erase({other->second.size, other->first}) > 0;
    };
    const auto absorb_next = [&] {
      piece->second.size += pieces_.extract(std::next(piece)).mapped().size;
    };
    if (is_idle_neighbour(std::next(piece))) absorb_next();
    if (piece != pieces_.begin() && is_idle_neighbour(std::prev(piece))) {
      --piece;
      absorb_next();
    }
    idle.emplace(piece->second.size, piece->first);
  }

  void empty_cache() {
    std::erase_if(pieces_, [&](const auto& entry) {
      const auto& [start, piece] = entry;
      if (piece.is_live || piece.segment != Range{Address{start}, piece.size}) return false;
      idle_[piece.is_small].erase({piece.size, start});
      held_ -= piece.size;
      return true;
    });
  }

 private:
  struct Piece {
    Bytes size = 0;
    Range segment;
    bool is_small = false;
    bool is_live = false;
  };

  bool add_segment(Bytes request, bool is_small) {
    const Bytes size = !is_small && request < 10 * kMiB ? 20 * kMiB : round_up(request, 2 * kMiB);
    if (size > capacity_ - held_) empty_cache();
    if (size > capacity_ - held_) return false;
    pieces_[next_] = {size, {Address{next_}, size}, is_small};
    idle_[is_small].emplace(size, next_);
    next_ += size;
    held_ += size;
    ++segments_made_;
    return true;
  }

  Bytes capacity_;
  Bytes held_ = 0;
  std::uint64_t segments_made_ = 0;
  Id next_ = 2 * kMiB;
  std::map<Id, Piece> pieces_;
  std::map<bool, std::set<std::pair<Bytes, Id>>> idle_;  ///< By whether they are small.
};

}  // namespace torch_pool::testing
