#pragma once

#include <map>
#include <set>

#include "driver/driver.h"
#include "features/migration.h"
#include "features/stash.h"
#include "growth/grower.h"

namespace torch_pool {

enum class Contents : std::uint8_t { keep, discard };

struct PauseReport {
  Bytes released = 0;
  Bytes unmovable = 0;  ///< In use in plain segments, which cannot be paused.
};

/// Gives a space's pages back to the device while its blocks keep their addresses, and brings them
/// back. Safe from any thread, without the pool's lock.
///
/// The copies take about as long as the calls that map and release, so the two overlap.
class Pauser {
 public:
  struct Attempt {
    bool resumed = false;
    Bytes needed = 0;
  };

  Pauser(Arena& arena, PageStore& pages, std::shared_ptr<Driver> driver, Planner& planner,
         Grower& grower, Reclaimer& reclaimer, Migrations& migrations)
      : arena_(arena),
        pages_(pages),
        driver_(*driver),
        planner_(planner),
        grower_(grower),
        reclaimer_(reclaimer),
        migrations_(migrations),
        buffers_(std::move(driver)) {}

  /// Of a region or, with no tag, of everything. Throws `PauseError`, or `Exhausted` if the host
  /// cannot keep the contents.
  PauseReport pause(Tag tag, Contents contents, const Caller& caller);
  /// With idle pages and new ones. If they are too few, it stays paused. Throws `PauseError`.
  [[nodiscard]] Attempt try_resume(Tag tag, const Caller& caller);
  void release_buffers();

  [[nodiscard]] Bytes buffer_bytes() const { return buffers_.size(); }
  /// The pages that `space` has given up. Needs the lock.
  [[nodiscard]] const Stash::Pages& absent_pages(const Space& space) const;

 private:
  /// Once the event has passed, all that a pause saves from below the address is on the host.
  struct CopiedUpTo {
    Address address{};
    std::shared_ptr<Event> event;
  };
  /// One space on its way out.
  struct Leaving {
    Space* space = nullptr;
    Stash::Pages pages;
    std::vector<Saved> saved{};
    std::vector<CopiedUpTo> progress{};
  };

  [[nodiscard]] std::vector<Space*> spaces_of(Tag tag, Presence presence);
  void refuse_shared_blocks(Tag tag, const std::vector<Space*>& spaces) const;
  [[nodiscard]] std::vector<Leaving> start_saving(const Migrations::Turn& turn, Contents contents);
  [[nodiscard]] std::vector<CopiedUpTo> queue_copies(const std::vector<Saved>& saved,
                                                     Stream stream);
  void give_up_pages(Leaving& leaving);
  void forget_idle_pages(Space& space, const Caller& caller);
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
  StashBuffers buffers_;
  /// Changed only by the thread whose turn it is, and only under the lock.
  std::map<const Space*, Stash> stashes_;
  std::set<Tag> resumed_;
};

}  // namespace torch_pool
