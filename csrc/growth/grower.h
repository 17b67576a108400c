#pragma once

#include <functional>

#include "growth/planner.h"
#include "growth/transaction.h"

namespace torch_pool {

/// Puts memory under addresses: for a miss, a reservation, a spill or a resume. It never waits for
/// the device.
class Grower {
 public:
  /// What differs from one kind of growth to the next.
  struct Steps {
    /// It is asked again after each thing that it asks for.
    std::function<Decision(const ArenaLock&)> decide;
    /// Once the memory is there. It gets the free block that holds it, and where in that the plan
    /// began. The block is null if the addresses were in use already, and live if it is the head of
    /// a loan.
    std::function<void(const ArenaLock&, Block*, Address)> finish;
    /// Queues copies into a range that has just got its pages.
    std::function<void(Range)> fill{};
    /// Waits for those copies, before their pages are kept or given back.
    std::function<void()> wait_for_copies{};
    /// Once nothing can fail: removes what the new pages replace.
    std::function<void(const ArenaLock&)> vacate{};
  };

  Grower(SharedArena& arena, PageStore& pages, StreamOrder& order, SegmentCalls& segments,
         UnderLock<Planner>& planner, ActivityLog& activity)
      : arena_(arena),
        pages_(pages),
        order_(order),
        segments_(segments),
        planner_(planner),
        activity_(activity) {}

  /// One attempt. If it returns false or throws, every block and page is where it was. With `fill`,
  /// the caller must have marked the miss's space as changing.
  [[nodiscard]] bool grow(Miss& miss, const Steps& steps);

  /// Asks the driver for `size` bytes if the device reports too few, since that report is only a
  /// hint. True if they are there after all, which the miss then remembers.
  [[nodiscard]] bool find_unreported(Miss& miss, Bytes size);

  /// Whether any page has ever been mapped.
  [[nodiscard]] bool paging_has_worked() const { return paging_has_worked_; }

 private:
  [[nodiscard]] bool add_addresses(Area& area, Bytes size);
  /// These two are given the lock under which the decision was made, and release it.
  [[nodiscard]] bool add_segment(ArenaLock lock, Bytes size, const Miss& miss, const Steps& steps);
  [[nodiscard]] bool add_pages(ArenaLock lock, BackingPlan plan, const Miss& miss,
                               const Steps& steps);
  [[nodiscard]] static bool place(Transaction& transaction, const Steps& steps);
  /// Returns the epoch after which the pages that moved are idle.
  Epoch commit(Transaction& transaction, const Miss& miss, const Steps& steps);
  [[nodiscard]] std::optional<Bytes> free_after_growth(const Miss& miss, Bytes size);

  SharedArena& arena_;
  PageStore& pages_;
  StreamOrder& order_;
  SegmentCalls& segments_;
  UnderLock<Planner>& planner_;
  ActivityLog& activity_;
  std::atomic<bool> paging_has_worked_{false};
};

}  // namespace torch_pool
