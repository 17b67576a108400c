#pragma once

#include "features/cold_pages.h"

namespace torch_pool {

/// Puts host pages under live blocks that go on being usable, only slowly. Safe from any thread,
/// without the pool's lock. See Note [Demoted pages].
class Demoter {
 public:
  Demoter(Arena& arena, PageStore& pages, Mover& mover)
      : arena_(arena), pages_(pages), mover_(mover) {}

  /// Demotes those of `cold` that are on the device, for as long as host pages are to be had. With
  /// `is_limited`, new ones stay within the `spill` or `offload` setting. Returns the bytes moved.
  Bytes demote(const Migrations::Turn& turn, std::vector<ColdPage> cold, bool is_limited);
  /// Moves the demoted pages whose blocks are all gone to the shelf.
  void collect_idle(Epoch passed);

 private:
  [[nodiscard]] std::vector<Departure> with_host_pages(std::vector<ColdPage> cold, bool is_limited);
  [[nodiscard]] std::optional<Address> map_elsewhere(Range range);
  void keep_idle(Pages pages, Range range);
  void adopt(Departure& departure);

  Arena& arena_;
  PageStore& pages_;
  Mover& mover_;
};

}  // namespace torch_pool
