#pragma once

#include "pages/host_shelf.h"
#include "pages/page_supply.h"
#include "pages/page_table.h"

namespace torch_pool {

/// A pool's physical memory. `budget` and `table` need the pool's lock, and the others must be used
/// without it.
struct PageStore {
  PageStore(PageCalls& driver, const Stats& stats, ActivityLog& activity)
      : driver(driver),
        activity(activity),
        budget(driver.traits(), stats),
        mapper(driver, activity),
        supply(driver, mapper, budget, activity),
        shelf(supply, mapper, driver.traits().granularity, budget.kept_on_host()) {}

  /// The mappings at which no block uses its page. See Note [Stale mappings].
  [[nodiscard]] Bytes stale_bytes() const {
    return surplus(mapper.mapped_bytes(), table.device_bytes());
  }

  PageCalls& driver;
  ActivityLog& activity;
  Budget budget;
  PageTable table;
  Mapper mapper;
  PageSupply supply;
  HostShelf shelf;  ///< Its pages count against the limit on host memory.
};

}  // namespace torch_pool
