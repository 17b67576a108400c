#pragma once

#include "features/demoter.h"
#include "features/promoter.h"

namespace torch_pool {

/// Changes which live blocks are on the host and which on the device. Safe from any thread, without
/// the pool's lock.
///
/// Each method that moves pages waits for the device first. Nothing may touch the blocks that move
/// until it returns. `cold` names blocks by their addresses, the coldest first.
class Residence {
 public:
  Residence(Arena& arena, PageStore& pages, StreamOrder& order, Planner& planner,
            Reclaimer& reclaimer, Migrations& migrations, Mover& mover)
      : arena_(arena),
        pages_(pages),
        order_(order),
        reclaimer_(reclaimer),
        migrations_(migrations),
        demoter_(arena, pages, mover),
        promoter_(arena, pages, planner, mover) {}

  // These do nothing during a capture, and return the bytes that they moved.

  /// Demotes about `size` more bytes of `cold`.
  Bytes demote(std::span<const Address> cold, Bytes size, const Caller& caller);
  /// Leaves the first `size` bytes of `cold` on the host, and as little else as there is room for.
  Bytes arrange(std::span<const Address> cold, Bytes size, const Caller& caller);
  /// Demotes any blocks, but gives up no reserved page. `is_limited` is as for `Demoter::demote`.
  Bytes demote_any(Bytes size, bool is_limited, const Caller& caller);
  Bytes promote_all(const Caller& caller);

  /// Promotes all that fits, and gives the host pages back. Throws `PauseError`.
  Bytes unspill(const Caller& caller);
  /// Gives back the host pages that hold nothing. False if there were none.
  bool release_spare_host_pages(const Caller& caller);
  /// The bytes of the live block at `start` that are on the host.
  [[nodiscard]] Bytes on_host(Address start);

 private:
  /// The spaces that a turn takes. Other threads wait to allocate there.
  enum class Taking : std::uint8_t { all, those_on_the_host };

  /// Runs `work` once the device is idle and the spaces are this thread's, unless it cannot be.
  Bytes in_turn(const Caller& caller, Taking taking,
                const std::function<Bytes(const Migrations::Turn&)>& work);
  [[nodiscard]] bool settle(const Caller& caller);
  [[nodiscard]] std::vector<ColdPage> coldest(const Migrations::Turn& turn,
                                              std::span<const Address> cold, Bytes size,
                                              bool counts_host_pages);
  [[nodiscard]] Bytes host_bytes();
  void make_room_to_promote(Bytes size, const Caller& caller);

  Arena& arena_;
  PageStore& pages_;
  StreamOrder& order_;
  Reclaimer& reclaimer_;
  Migrations& migrations_;
  Demoter demoter_;
  Promoter promoter_;
};

}  // namespace torch_pool
