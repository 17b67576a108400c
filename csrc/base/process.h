#pragma once

#include <atomic>

#include "base/units.h"

namespace torch_pool {
namespace detail {
inline std::atomic<bool> forked{false};
}

/// Call before first using a device. From then on, `in_forked_child` is true after a `fork`.
void watch_for_forks();

/// True in a child that inherited device state, which it can neither use nor lock.
inline bool in_forked_child() { return detail::forked.load(std::memory_order_relaxed); }

/// How many more addresses `ulimit -v` lets this process reserve.
Bytes addresses_left_to_process();

}  // namespace torch_pool
