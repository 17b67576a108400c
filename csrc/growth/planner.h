#pragma once

#include <span>
#include <variant>

#include "arena/arena.h"
#include "growth/backing_plan.h"
#include "growth/miss.h"
#include "growth/page_sizes.h"
#include "growth/regrowth.h"

namespace torch_pool {

/// What to do next about a miss.
namespace decision {
struct Refuse {};
/// Ask the device how much is free, and decide again.
struct AskDevice {};
/// Reserve at least so many addresses, and decide again.
struct AddAddresses {
  Area* area = nullptr;
  Bytes size = 0;
};
/// A free block will do as it is.
struct Reuse {
  Block* block = nullptr;
};
struct AddSegment {
  Bytes size = 0;
};
}  // namespace decision

using Decision = std::variant<decision::Refuse, decision::AskDevice, decision::AddAddresses,
                              decision::Reuse, decision::AddSegment, BackingPlan>;

/// Decides where a miss gets its addresses and its pages. It makes no driver call. The
/// pool keeps it `UnderLock`.
class Planner {
 public:
  Planner(Arena& arena, const DeviceTraits& traits, const Timeline& timeline)
      : arena_(arena),
        table_(arena.table()),
        budget_(arena.budget()),
        timeline_(timeline),
        granularity_(traits.granularity),
        page_sizes_(arena.ledger().stats(), traits) {}

  void apply(const Settings& settings);
  /// The cache was emptied. `Regrowth` explains the two figures.
  void note_trim(Bytes released, Bytes need);
  void note_move(const Miss& miss, std::size_t pages, Bytes moved) {
    moves_.note_move(miss.point, miss.size, pages, moved);
  }
  [[nodiscard]] MoveCause move_cause() const { return moves_.cause(); }
  [[nodiscard]] Point point_of(Bytes size) const;
  [[nodiscard]] const PageSizes& page_sizes() const { return page_sizes_; }

  /// A free block in a private page that suits the request, or null.
  [[nodiscard]] Block* in_private_page(const Miss& miss) const;
  /// The cheapest place for a request.
  [[nodiscard]] Decision for_request(const Miss& miss);
  /// New pages of the smallest size, which can serve any request later.
  [[nodiscard]] Decision for_reservation(const Miss& miss);
  /// Addresses that had no pages, with host pages for the shortfall. `device_margin` of the
  /// device's room is left alone.
  [[nodiscard]] Decision for_spill(const Miss& miss, Bytes host_spare, Bytes device_margin);
  /// Device pages under addresses that blocks have already. At least `least_created` must be new.
  [[nodiscard]] Decision for_slots(const Miss& miss, std::span<const Slot> slots,
                                   Bytes least_created);

  /// Whether there is free memory that the asking stream may take only behind a fence.
  [[nodiscard]] bool could_use_fence(const Miss& miss) const;
  /// Whether a fence that has yet to be recorded could bring a block that fits, or a whole page.
  [[nodiscard]] bool wants_fence(const Miss& miss) const;
  /// Whether the job can spare the time for that fence. If not, the pool grows.
  [[nodiscard]] bool pay_for_fence(const Miss& miss) {
    return miss.at_limit || moves_.pay_for_fence();
  }
  /// Whether a small request would grow the pool, or take a large page, while large pages are idle.
  /// It is better to release one of those, and create small ones.
  [[nodiscard]] bool wants_smaller_pages(const Miss& miss);
  /// The bytes of idle private pages to release first, because the miss cannot use them and would
  /// grow the pool too far.
  [[nodiscard]] Bytes private_pages_to_release(const Miss& miss);
  [[nodiscard]] bool claim_fence() { return regrowth_.claim_fence(); }

 private:
  [[nodiscard]] bool is_regrowing(const Miss& miss) const;
  /// Refuses if the request should share pages.
  [[nodiscard]] Decision with_private_page(const Miss& miss);
  [[nodiscard]] Decision with_segment(const Miss& miss);
  [[nodiscard]] Decision with_pages(const Miss& miss, std::optional<Run> run);
  [[nodiscard]] Decision with_loan(const Miss& miss, const std::vector<Block*>& donors, Bytes room);
  [[nodiscard]] Decision with_new_pages(Area& area, Bytes size, Bytes page) const;
  [[nodiscard]] Reach reach_of(const Miss& miss) const;
  bool join_across_streams(const Reach& reach, bool small_too = true);
  [[nodiscard]] std::optional<Run> clean_hole(Area& area, Bytes size) const;
  /// These two are empty until the device has been asked how much is free.
  [[nodiscard]] std::optional<Bytes> room_for(const Miss& miss, Bytes wanted);
  [[nodiscard]] std::optional<PlanLimits> limits_for(const Miss& miss);
  [[nodiscard]] Bytes allowance_for(const Miss& miss);
  [[nodiscard]] std::vector<Block*> donors_for(const Miss& miss) const;

  Arena& arena_;
  const PageTable& table_;
  Budget& budget_;
  const Timeline& timeline_;
  Bytes granularity_;
  PageSizes page_sizes_;
  Regrowth regrowth_{arena_.ledger().stats(), granularity_};
  MovePolicy moves_{arena_.ledger().stats(), table_};
};

}  // namespace torch_pool
