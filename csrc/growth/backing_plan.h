#pragma once

#include <optional>
#include <span>
#include <vector>

#include "arena/space.h"
#include "growth/runs.h"
#include "pages/page_table.h"

namespace torch_pool {

/// One page to put under `to`: the idle page that is at `from`, or else a new one.
struct Placement {
  Range to;
  std::optional<Address> from;
  Place place = Place::device;  ///< Of a new page.
  const Area* area = nullptr;   ///< Around `to`.
  const Area* donor = nullptr;  ///< Around `from`.
};

/// The ranges that placements fill, with neighbours joined.
std::vector<Range> stretches_of(std::span<const Placement> placements);

/// Addresses that blocks have already, and that need device pages under exactly them.
struct Slot {
  Range range;
  Bytes page = 0;  ///< The size of a new page, where it fits.
  const Area* area = nullptr;
};

/// What a plan may spend.
struct PlanLimits {
  Bytes page = 0;           ///< The size of a new page, where it fits.
  Bytes smallest_page = 0;  ///< The least that a new page shrinks to, to waste less.
  Bytes largest_moved = 0;  ///< Idle pages above this size stay where they are.
  Bytes allowance = 0;      ///< Bytes to create even though idle pages could move.
  Bytes room = 0;           ///< Bytes that can be created at all.
  /// Empty unless host pages may make up the shortfall. Then, the bytes of them that can be
  /// created.
  std::optional<Bytes> host_room{};
  bool grows_ahead = false;  ///< New pages keep their size, though the request needs less.
  /// New pages end with the request, so that no neighbour shares more than the smallest one.
  bool fits_exactly = false;
};

/// Idle pages in a row that leave one free block.
struct Donation {
  Block* block = nullptr;
  Range pages;
  Place place = Place::device;
};

/// How to back the holes of a run, or some slots.
struct BackingPlan {
  Block* first = nullptr;             ///< Of the run. Null for slots.
  std::vector<Placement> placements;  ///< Lowest address first.
  std::vector<Donation> donations;    ///< Highest address first.
  Address end{};                      ///< Of the request, or of the last page if that is higher.
  Bytes created = 0;
  Bytes created_on_host = 0;
  Bytes moved = 0;
  bool only_adds = false;  ///< It only adds idle pages, after which the miss is decided again.
  Bytes loan = 0;  ///< Unless it is zero, the pages are only lent, to a request of this size.
};

/// Chooses a page for every part of the holes in the first `size` bytes of `run`. `donors` are free
/// blocks whose whole pages may move, to be used in order. Empty if the limits are too tight.
std::optional<BackingPlan> plan_backing(const Run& run, Bytes size, const PlanLimits& limits,
                                        const std::vector<Block*>& donors, const PageTable& pages);

/// Lends idle pages to a request at the start of `hole`, in the order of the plan's donations.
std::optional<BackingPlan> plan_loan(Block& hole, Bytes size, Bytes granularity,
                                     const std::vector<Block*>& donors, const PageTable& pages);

/// As `plan_backing`, for `slots`. New pages come first until the allowance is reached, even if the
/// last one goes beyond it.
std::optional<BackingPlan> plan_slots(std::span<const Slot> slots, PlanLimits limits,
                                      const std::vector<Block*>& donors, const PageTable& pages);

}  // namespace torch_pool
