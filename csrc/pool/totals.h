#pragma once

#include "base/units.h"

namespace torch_pool {

/// What a pool can say about itself at once, with no driver call and no walk over its blocks.
struct Totals {
  Bytes held = 0;
  Bytes live = 0;
  Bytes idle = 0;  ///< Held and free for any tensor. Some of it may lie in pages that are in use.
  Bytes reserved = 0;
  Bytes limit = kUnlimited;
  Bytes headroom = 0;
  Bytes on_host = 0;  ///< Spilled, demoted or paused.
  Bytes demoted = 0;
  std::uint64_t allocations = 0;
  bool is_capturing = false;
};

}  // namespace torch_pool
