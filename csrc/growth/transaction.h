#pragma once

#include <functional>

#include "arena/arena_lock.h"
#include "growth/backing_plan.h"
#include "pages/page_store.h"

namespace torch_pool {

/// Carries out one plan: all of it, or none.
///
/// Note [Transactions]. It is made under the pool's lock, and sets aside the addresses, the idle
/// pages and the part of the budget that the plan needs. `place` then calls the driver without the
/// lock, while other threads go on around what was set aside. `commit` needs the lock again, and
/// cannot fail. If it never comes, the destructor puts everything back.
class Transaction {
 public:
  Transaction(const ArenaLock& lock, SharedArena& arena, PageStore& pages, BackingPlan plan);
  Transaction(const Transaction&) = delete;
  Transaction& operator=(const Transaction&) = delete;
  /// The lock must not be held.
  ~Transaction();

  [[nodiscard]] const BackingPlan& plan() const { return plan_; }

  /// False if the device is full. If `on_placed` is given, the work is done in batches, and it
  /// hears of each range as soon as that can be used.
  [[nodiscard]] bool place(const std::function<void(Range)>& on_placed);

  /// Returns the epoch after which the pages that moved are idle.
  Epoch commit(const ArenaLock& lock, const Origin* origin);

  /// The same for a loan, which it takes for `stream`.
  Loan& commit_loan(const ArenaLock& lock, Point point, Stream stream);

 private:
  [[nodiscard]] bool place_batch(std::size_t first, std::size_t end);

  SharedArena& arena_;
  PageStore& pages_;
  Transit::Ticket ticket_;
  BackingPlan plan_;
  Grant on_device_;
  Grant on_host_;
  std::vector<Block*> run_;
  std::vector<Page*> placed_;  ///< For each placement. Null until a new page has been created.
  PageTable fresh_;            ///< The new pages, under the homes that they will have.
  bool committed_ = false;
};

}  // namespace torch_pool
