#pragma once

#include <map>
#include <set>

#include "driver/driver.h"
#include "features/mover.h"

namespace torch_pool {

enum class Contents : std::uint8_t { keep, discard };

struct PauseReport {
  Bytes released = 0;
  Bytes unmovable = 0;  ///< In use in plain segments, which cannot be paused.
};

/// Gives a space's pages back to the device while its blocks keep their addresses, and brings them
/// back. Safe from any thread, without the pool's lock.
///
/// Contents that are kept go into host pages under the same addresses, where they can still be
/// used. Those pages are in the stash and not in the page table, so no limit of the pool counts
/// them.
class Pauser {
 public:
  struct Attempt {
    bool resumed = false;
    Bytes needed = 0;
  };

  Pauser(Arena& arena, PageStore& pages, std::shared_ptr<Driver> driver, Planner& planner,
         Grower& grower, Reclaimer& reclaimer, Migrations& migrations, Mover& mover)
      : arena_(arena),
        pages_(pages),
        driver_(*driver),
        planner_(planner),
        grower_(grower),
        reclaimer_(reclaimer),
        migrations_(migrations),
        mover_(mover),
        buffers_(std::move(driver)) {}
  Pauser(const Pauser&) = delete;
  Pauser& operator=(const Pauser&) = delete;

  /// Of a region or, with no tag, of everything. Throws `PauseError`, or `Exhausted` if the host
  /// cannot keep the contents.
  PauseReport pause(Tag tag, Contents contents, const Caller& caller);
  /// With idle pages and new ones. If they are too few, it stays paused. Throws `PauseError`.
  [[nodiscard]] Attempt try_resume(Tag tag, const Caller& caller);
  void release_buffers();
  /// Paused or not. Nothing else may use the pool any more.
  void release_everything();

  [[nodiscard]] Bytes buffer_bytes() const { return kept_ + buffers_.size(); }
  /// The pages that `space` has given up. Needs the lock.
  [[nodiscard]] const Stash::Pages& absent_pages(const Space& space) const;

 private:
  [[nodiscard]] std::vector<Space*> spaces_of(Tag tag, Presence presence);
  void refuse_shared_blocks(Tag tag, const std::vector<Space*>& spaces) const;
  /// Those whose contents matter come first, and are counted in `with_contents`.
  [[nodiscard]] std::vector<Departure> departures_of(const Migrations::Turn& turn,
                                                     Contents contents, std::size_t& with_contents);
  void find_host_memory(std::span<Departure> departures);
  void give_up_pages(Departure& departure, PageSupply::Batch& batch);
  void forget_idle_pages(Space& space, const Caller& caller);
  [[nodiscard]] Attempt resume_in_turn(Tag tag, const Caller& caller);
  [[nodiscard]] bool bring_back(Migrations::Turn& turn, Miss& miss, std::span<const Slot> slots);
  [[nodiscard]] std::vector<Slot> with_large_pages(const std::vector<Slot>& slots,
                                                   const std::vector<Space*>& spaces) const;
  void close_stashes(Migrations::Turn& turn);

  Arena& arena_;
  PageStore& pages_;
  StreamCalls& driver_;
  Planner& planner_;
  Grower& grower_;
  Reclaimer& reclaimer_;
  Migrations& migrations_;
  Mover& mover_;
  std::atomic<Bytes> kept_{0};
  HostShelf shelf_{pages_.supply, pages_.mapper, pages_.driver.traits().granularity, kept_};
  StashBuffers buffers_;
  /// Changed only by the thread whose turn it is, and only under the lock.
  std::map<const Space*, Stash> stashes_;
  std::set<Tag> resumed_;
};

}  // namespace torch_pool
