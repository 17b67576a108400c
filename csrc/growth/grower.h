#pragma once

#include <functional>

#include "growth/planner.h"
#include "growth/transaction.h"

namespace torch_pool {

/// Puts memory under addresses: for a miss, a reservation, a spill or a resume. It never waits for
/// the device. Safe from any thread, without the pool's lock.
class Grower {
 public:
  /// What differs from one kind of growth to the next.
  struct Steps {
    /// Under the lock. It is asked again after each thing that it asks for.
    std::function<Decision()> decide;
    /// Under the lock, once the memory is there. It gets the free block that holds it, and where in
    /// that the plan began. The block is null if the addresses were in use already, and live
    /// if it is the head of a loan.
    std::function<void(Block*, Address)> finish;
    /// Without the lock: queues copies into a range that has just got its pages.
    std::function<void(Range)> fill{};
    /// Without the lock: waits for those copies, before their pages are kept or given back.
    std::function<void()> wait_for_copies{};
    /// Under the lock, once nothing can fail: takes the pages that the new ones replace.
    std::function<void()> vacate{};
  };

  Grower(Arena& arena, PageStore& pages, StreamOrder& order, SegmentCalls& segments,
         Planner& planner, ActivityLog& activity)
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
  [[nodiscard]] bool add_segment(Arena::Lock lock, Bytes size, const Miss& miss,
                                 const Steps& steps);
  [[nodiscard]] bool add_pages(Arena::Lock lock, BackingPlan plan, const Miss& miss,
                               const Steps& steps);
  [[nodiscard]] static bool place(Transaction& transaction, const Steps& steps);
  /// Returns the epoch after which the pages that moved are idle.
  Epoch commit(Transaction& transaction, const Miss& miss, const Steps& steps);
  [[nodiscard]] std::optional<Bytes> free_after_growth(const Miss& miss, Bytes size);

  Arena& arena_;
  PageStore& pages_;
  StreamOrder& order_;
  SegmentCalls& segments_;
  Planner& planner_;
  ActivityLog& activity_;
  std::atomic<bool> paging_has_worked_{false};
  // Under the pool's lock.
  std::uint64_t segments_made_ = 0;
};

}  // namespace torch_pool
