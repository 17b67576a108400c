#pragma once

#include "pages/page_supply.h"

namespace torch_pool {

/// The calls that make, map and release a pool's pages. They run without the pool's lock.
struct PageStore {
  PageStore(PageCalls& driver, ActivityLog& activity) : driver(driver), activity(activity) {}

  PageCalls& driver;
  ActivityLog& activity;
  Grants grants;
  Mapper mapper{driver, activity};
  PageSupply supply{driver, mapper, grants, activity};
};

}  // namespace torch_pool
