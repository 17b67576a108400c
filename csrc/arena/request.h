#pragma once

#include "arena/space.h"
#include "ledger/history.h"

namespace torch_pool {

/// Who is calling: their current stream and, while a history is kept, their origin.
struct Caller {
  Stream stream{};
  const Origin* origin = nullptr;
};

/// Where another library needs plain segments. Regions keep their pages, so that they can pause.
enum class PlainFor : std::uint8_t { nothing, private_pools, all_but_regions };

struct Request {
  Bytes size = 0;
  Caller caller{};
  Backing backing = Backing::paged;
  Tag region = nullptr;
  PlainFor plain_for = PlainFor::nothing;
  bool process_wide = false;  ///< PyTorch keeps it for the whole process, so it joins no region.
};

/// A block that was just allocated or freed, and the pool's totals afterwards.
struct Receipt {
  Range block;
  Bytes live = 0;
  Bytes held = 0;
};

inline Bytes block_size(Bytes requested) {
  return round_up(std::max<Bytes>(requested, 1), kAlignment);
}

}  // namespace torch_pool
