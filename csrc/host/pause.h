#pragma once

#include <map>
#include <set>

#include "driver/driver.h"
#include "host/page_swap.h"

namespace torch_pool {

enum class Contents : std::uint8_t { keep, discard };

struct PauseReport {
  Bytes released = 0;
  Bytes unmovable = 0;  ///< In use in plain segments, which cannot be paused.
};

/// A page that a paused space has given back. Its heap still counts the addresses as backed.
struct AbsentPage {
  Bytes size = 0;
  const Area* area = nullptr;
};
using AbsentPages = std::map<Address, AbsentPage>;

/// Gives a space's pages back to the device while its blocks keep their addresses, and brings them
/// back.
///
/// Contents that are kept go into host pages under the same addresses, where they can still be
/// used. Those pages are not in the page table, so no limit of the pool counts them.
class Pause {
 public:
  /// Runs a step while nothing else touches device memory.
  using Hold = std::function<void(const std::function<void()>&)>;
  struct Attempt {
    bool resumed = false;
    Bytes needed = 0;
  };

  Pause(SharedArena& arena, PageStore& pages, std::shared_ptr<Driver> driver,
        UnderLock<Planner>& planner, Grower& grower, Reclaimer& reclaimer, HostCache& cache,
        PageSwap& swap, Hold hold)
      : arena_(arena),
        pages_(pages),
        planner_(planner),
        grower_(grower),
        reclaimer_(reclaimer),
        cache_(cache),
        swap_(swap),
        hold_(std::move(hold)),
        pinned_(std::move(driver)) {}

  /// Of a region or, with no tag, of everything. Throws `PauseError`, or `Exhausted` if the host
  /// cannot keep the contents.
  PauseReport pause(Tag tag, Contents contents, const Caller& caller);
  /// With idle pages and new ones. If they are too few, it stays paused. Throws `PauseError`.
  [[nodiscard]] Attempt try_resume(Tag tag, const Caller& caller);
  /// Gives back the host memory that earlier pauses have left spare.
  void release_memory();
  /// Spare or not. Nothing else may use the pool any more.
  void release_everything();

  [[nodiscard]] Bytes host_bytes() const { return cache_.bytes_for_pausing() + pinned_.size(); }
  [[nodiscard]] const AbsentPages& absent_pages(const ArenaLock& lock, const Space& space);
  /// Whether the space is paused, and a kernel would fault on its blocks. With none, whether any
  /// is.
  [[nodiscard]] bool is_unreadable(const ArenaLock& lock, const Space* space = nullptr);

 private:
  using Session = PageSwap::Session;

  /// What a paused space needs in order to resume.
  struct Paused {
    AbsentPages pages;
    Bytes size = 0;  ///< Of those pages.
    std::vector<HostCopy> copies;
    HostPages host_pages;
    bool is_unreadable = false;
  };

  /// Making them takes far longer than the swap, so it is done before other threads are held up.
  void make_host_pages(Tag tag);
  [[nodiscard]] PauseReport swap_out(Tag tag, Contents contents, const Caller& caller);
  /// For all of them or for none.
  [[nodiscard]] bool take_host_pages(std::span<Outgoing> outgoing);
  void put_back_host_pages(std::span<Outgoing> outgoing);
  void find_host_memory(std::span<Outgoing> outgoing);
  void give_up_pages(const ArenaLock& lock, Outgoing& outgoing, PageSupply::Batch& batch);
  void forget_idle_pages(const ArenaLock& lock, Space& space, const Caller& caller);
  [[nodiscard]] Attempt resume_once(Tag tag, const Caller& caller);
  [[nodiscard]] std::vector<Slot> with_large_pages(const ArenaLock& lock, const Session& session,
                                                   const std::vector<Slot>& slots);
  [[nodiscard]] bool bring_back(Session& session, Miss& miss, std::span<const Slot> slots);
  void end_pause(const ArenaLock& lock, const Space& space);

  SharedArena& arena_;
  PageStore& pages_;
  UnderLock<Planner>& planner_;
  Grower& grower_;
  Reclaimer& reclaimer_;
  HostCache& cache_;
  PageSwap& swap_;
  Hold hold_;
  PinnedCopies pinned_;  ///< Only the thread that has the session changes it.
  UnderLock<std::map<const Space*, Paused>> paused_;
  UnderLock<std::set<Tag>> resumed_;
};

}  // namespace torch_pool
