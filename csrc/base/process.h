#pragma once

#include <atomic>

#include "base/errors.h"
#include "base/units.h"

namespace torch_pool {
namespace detail {
inline std::atomic<bool> forked{false};
}

/// Call before first using a device. From then on, `in_forked_child` is true after a `fork`.
void watch_for_forks();

/// True in a child that inherited device state, which it can neither use nor lock.
inline bool in_forked_child() { return detail::forked.load(std::memory_order_relaxed); }

/// Throws `Error` in such a child.
inline void require_own_process() {
  if (in_forked_child()) throw Error("a forked child cannot use its parent's device");
}

/// For a thread of ours, so that signals go to the program's own threads.
void block_signals_on_this_thread();

/// How many more addresses `ulimit -v` lets this process reserve.
Bytes addresses_left_to_process();

}  // namespace torch_pool
