#pragma once

#include "growth/reclaimer.h"

namespace torch_pool {

/// Gives back the headroom that tensors have borrowed, as their pages fall idle. It never waits.
/// Safe from any thread, without the pool's lock.
class Headroom {
 public:
  Headroom(Arena& arena, PageStore& pages, StreamOrder& order, Reclaimer& reclaimer)
      : arena_(arena), pages_(pages), order_(order), reclaimer_(reclaimer) {}

  /// Whether a block that has just been freed brings a page to give back. Needs the lock.
  [[nodiscard, gnu::noinline]] bool is_helped_by(const Block& block) const;
  /// Records a fence, and gives back what is idle already. True if `repay` should be called later.
  bool start_repaying();
  /// Gives back what is idle by now. True if more may be, once a fence passes.
  bool repay();

 private:
  [[nodiscard]] Bytes owed() const;

  Arena& arena_;
  PageStore& pages_;
  StreamOrder& order_;
  Reclaimer& reclaimer_;
};

}  // namespace torch_pool
