#pragma once

#include "arena/space.h"

namespace torch_pool {

/// What a thread has chosen for its allocations. It is one object, because a hit pays for each
/// thread-local variable that it finds.
struct ThreadState {
  Backing backing = Backing::paged;
  Tag region = nullptr;
  std::size_t last_device = 0;  ///< Where a free looks first: it is told only the pointer.
};

inline thread_local constinit ThreadState this_thread;

}  // namespace torch_pool
