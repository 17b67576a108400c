#pragma once

#include <set>

#include "features/mover.h"

namespace torch_pool {

/// Puts device pages under blocks that have spilled or were demoted. Safe from any thread, without
/// the pool's lock.
class Promoter {
 public:
  struct Choice {
    std::set<Address> staying{};  ///< The homes of host pages to leave alone.
    Bytes most = kUnlimited;
    bool may_borrow_headroom = true;
  };

  Promoter(Arena& arena, PageStore& pages, Planner& planner, Mover& mover)
      : arena_(arena), pages_(pages), planner_(planner), mover_(mover) {}

  /// As many host pages of the turn's spaces as there is room for. They go to the shelf. Returns
  /// their bytes.
  Bytes promote(const Migrations::Turn& turn, const Choice& choice, const Caller& caller);

 private:
  struct OnHost {
    Area* area = nullptr;
    Range home;
    Page* page = nullptr;
  };

  [[nodiscard]] std::vector<OnHost> host_pages(const Migrations::Turn& turn, const Choice& choice);
  [[nodiscard]] bool promote_together(const Migrations::Turn& turn, std::span<const OnHost> pages,
                                      Miss miss);

  Arena& arena_;
  PageStore& pages_;
  Planner& planner_;
  Mover& mover_;
};

}  // namespace torch_pool
