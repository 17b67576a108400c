#pragma once

#include "arena/arena_lock.h"

namespace torch_pool {

/// Tells offloading about single blocks, and when they are freed. Safe from any thread.
class FollowedBlocks {
 public:
  struct Facts {
    Range range;
    Stream stream{};
    bool is_ordinary = false;  ///< It is in the main pool, or has spilled from there.
  };

  explicit FollowedBlocks(SharedArena& arena) : arena_(arena) {}

  /// The live blocks of at least `least` bytes, by address.
  [[nodiscard]] std::vector<Address> live_from(Bytes least) {
    std::vector<Address> found;
    arena_.lock()->live().for_each([&](Address start, const Block& block) {
      if (block.size >= least) found.push_back(start);
    });
    std::ranges::sort(found);
    return found;
  }

  /// Once the block is freed, `take_freed` gives `ticket`, which must not be zero. Empty unless it
  /// is live and its pages could leave the device.
  std::optional<Facts> follow(Address start, std::uint64_t ticket) {
    const ArenaLock lock = arena_.lock();
    Block* block = lock->live().find(start);
    if (block == nullptr || !can_leave(area_of(*block))) return std::nullopt;
    lock->follow(*block, ticket);
    return Facts{block->range(), stream_of(*block), is_ordinary(area_of(*block))};
  }

  [[nodiscard]] bool is_ordinary(Address start) {
    const ArenaLock lock = arena_.lock();
    const Block* block = lock->live().find(start);
    return block != nullptr && is_ordinary(area_of(*block));
  }

  [[nodiscard]] std::vector<std::uint64_t> take_freed() { return arena_.lock()->take_freed(); }

  void set_away_bytes(Bytes size) { arena_.lock()->set_away_bytes(size); }

  /// Whether a graph may replay over blocks without telling the pool.
  [[nodiscard]] bool any_private_pool_is_retained() {
    const ArenaLock lock = arena_.lock();
    return std::ranges::any_of(lock->spaces().all(), &Space::is_retained);
  }

 private:
  static bool can_leave(const Area& area) {
    return area.backing == Backing::paged && area.space.is_eager();
  }
  static bool is_ordinary(const Area& area) {
    return can_leave(area) && area.space.role != Role::region;
  }

  SharedArena& arena_;
};

}  // namespace torch_pool
