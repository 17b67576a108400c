#pragma once

#include <span>
#include <variant>

#include "arena/arena.h"
#include "growth/backing_plan.h"
#include "growth/miss.h"
#include "growth/slack.h"
#include "pages/page_store.h"

namespace torch_pool {

/// What to do next about a miss.
namespace decision {
struct Refuse {};
/// Ask the device how much is free, and decide again.
struct AskDevice {};
/// Reserve at least so many addresses, and decide again.
struct AddAddresses {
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

/// Decides where a miss gets its addresses and its pages. It makes no driver call, and needs the
/// pool's lock.
class Planner {
 public:
  Planner(Arena& arena, PageStore& pages, const Timeline& timeline)
      : arena_(arena),
        table_(pages.table),
        budget_(pages.budget),
        timeline_(timeline),
        granularity_(pages.driver.traits().granularity) {}

  void apply(const Settings& settings);
  /// Forgets which misses have repeated.
  void forget_loops() { slack_ = {}; }
  void note_move(const Miss& miss) { slack_.note_move(point_of(miss)); }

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

 private:
  [[nodiscard]] Decision with_segment(const Miss& miss);
  [[nodiscard]] Decision with_pages(const Miss& miss, std::optional<Run> run);
  [[nodiscard]] Reach reach_of(const Miss& miss) const;
  bool join_across_streams(const Reach& reach);
  [[nodiscard]] std::optional<Run> clean_hole(Area& area, Bytes size) const;
  /// These two are empty until the device has been asked how much is free.
  [[nodiscard]] std::optional<Bytes> room_for(const Miss& miss, Bytes wanted);
  [[nodiscard]] std::optional<PlanLimits> limits_for(const Miss& miss);
  [[nodiscard]] Bytes allowance_for(const Miss& miss);
  [[nodiscard]] Slack::Point point_of(const Miss& miss) const;
  [[nodiscard]] std::vector<Block*> donors_for(const Miss& miss) const;

  Arena& arena_;
  const PageTable& table_;
  Budget& budget_;
  const Timeline& timeline_;
  Bytes granularity_;
  std::optional<Bytes> page_size_;
  double slack_share_ = 0;
  Slack slack_;
};

}  // namespace torch_pool
