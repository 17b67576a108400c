#pragma once

#include "features/mover.h"

namespace torch_pool {

/// A page in which every block that is in use is cold.
struct ColdPage {
  Area* area = nullptr;
  Home home;
  Address anchor{};  ///< One of those blocks.
};

/// The first pages that `blocks` cover between them, taken in their order, up to about `size`
/// bytes. Unless `counts_host_pages`, those come on top.
///
/// It passes over what is not live, what is shared with another process, and spaces that the turn
/// does not have. Needs the lock.
[[nodiscard]] std::vector<ColdPage> coldest_pages(Arena& arena, PageTable& table,
                                                  const Migrations::Turn& turn,
                                                  std::span<const Address> blocks, Bytes size,
                                                  bool counts_host_pages);

}  // namespace torch_pool
