#pragma once

#include <algorithm>
#include <string>

#include "base/units.h"

namespace torch_pool {

/// The host's memory, as the tightest of the machine and of this process's control groups sees it.
struct HostMemory {
  Bytes free = kUnlimited;  ///< Including file caches, which the kernel can drop.
  Bytes total = kUnlimited;

  /// What may be locked while leaving the rest of the job room to breathe.
  [[nodiscard]] Bytes spare() const { return surplus(free, std::max(256 * kMiB, total / 20)); }
};

/// Reads `/proc` and `/sys` under `root`. A file that is missing sets no limit. `uncharged` is
/// memory that this process has, and that its control groups do not count.
HostMemory read_host_memory(const std::string& root = "", Bytes uncharged = 0);

/// The numbers of the machine's NUMA nodes.
std::vector<int> memory_nodes();

/// Faults in every page of a fresh mapping, on several threads if it is large.
void touch_pages(Range mapping);

}  // namespace torch_pool
