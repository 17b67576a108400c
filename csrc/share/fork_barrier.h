#pragma once

#include <mutex>

namespace torch_pool {

/// No thread can fork while the result lives. Hold it for as long as a page's descriptor is open,
/// because a child that inherited one would keep the page's memory taken. Wait for nothing else
/// meanwhile.
[[nodiscard]] std::unique_lock<std::mutex> hold_off_forks();

}  // namespace torch_pool
