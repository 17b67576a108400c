#include "growth/planner.h"

#include <bit>

namespace torch_pool {
namespace {

constexpr Bytes kLargestPage = 8 * kMiB;
constexpr Bytes kPagesPerRequest = 4;

/// PyTorch's own sizes, which users of `MemPool` allocators have come to expect.
Bytes segment_size(Bytes request) {
  if (size_class_of(request) == SizeClass::small) return 2 * kMiB;
  return request < 10 * kMiB ? 20 * kMiB : round_up(request, 2 * kMiB);
}

/// Room beyond a request for its last page, whether that is new or idle.
Bytes margin_for(const PlanLimits& limits) { return std::max(limits.page, kLargestPage); }

Decision or_refuse(std::optional<BackingPlan> plan) {
  if (plan) return std::move(*plan);
  return decision::Refuse{};
}

}  // namespace

void Planner::apply(const Settings& settings) {
  page_size_ = settings.page_size;
  slack_share_ = settings.slack;
  forget_loops();
}

Decision Planner::for_request(const Miss& miss) {
  Area& area = *miss.area;
  const Reach reach = reach_of(miss);
  if (Block* block = area.best_fit(miss.size, reach.stream)) return decision::Reuse{block};
  area.settle_holes(reach.passed);
  std::optional<Run> run = cheapest_run(area, miss.size, reach);
  if (run && run->unbacked == 0) return or_refuse(plan_backing(*run, miss.size, {}, {}, table_));
  if (area.backing == Backing::plain) return with_segment(miss);
  if (miss.space->is_eager() && join_across_streams(reach)) {
    run = cheapest_run(area, miss.size, reach);
  }
  return with_pages(miss, run);
}

Decision Planner::with_segment(const Miss& miss) {
  const Bytes size = miss.at_limit ? round_up(miss.size, 2 * kMiB) : segment_size(miss.size);
  // A user's allocator may have more than the device does, such as managed memory.
  const std::optional<Bytes> room =
      miss.space->source ? budget_.room_under_limit() : room_for(miss, size);
  if (!room) return decision::AskDevice{};
  if (size > *room) return decision::Refuse{};
  return decision::AddSegment{size};
}

Decision Planner::with_pages(const Miss& miss, std::optional<Run> run) {
  const std::optional<PlanLimits> limits = limits_for(miss);
  if (!limits) return decision::AskDevice{};
  const Bytes margin = margin_for(*limits);
  if (!run) return decision::AddAddresses{miss.size + margin};
  const std::vector<Block*> donors = donors_for(miss);
  std::optional<BackingPlan> plan = plan_backing(*run, miss.size, *limits, donors, table_);
  if (plan || !miss.at_limit) return or_refuse(std::move(plan));
  // The idle pages may be too large for the holes of the cheapest run.
  run = open_ended_run(*miss.area, miss.size, margin, reach_of(miss));
  if (!run) return decision::AddAddresses{miss.size + margin};
  return or_refuse(plan_backing(*run, miss.size, *limits, donors, table_));
}

Decision Planner::for_reservation(const Miss& miss) {
  const std::optional<Bytes> room = room_for(miss, miss.size);
  if (!room) return decision::AskDevice{};
  if (miss.size > *room) return decision::Refuse{};
  if (miss.area->backing == Backing::plain) return decision::AddSegment{miss.size};
  const std::optional<Run> run = clean_hole(*miss.area, miss.size);
  if (!run) return decision::AddAddresses{miss.size};
  const PlanLimits limits{granularity_, granularity_, 0, miss.size, miss.size};
  return or_refuse(plan_backing(*run, miss.size, limits, {}, table_));
}

Decision Planner::for_spill(const Miss& miss, Bytes host_spare, Bytes device_margin) {
  if (miss.area->size_class == SizeClass::small) {
    if (Block* block = miss.area->best_fit(miss.size, miss.caller.stream)) {
      return decision::Reuse{block};
    }
  }
  join_across_streams(reach_of(miss));
  std::optional<PlanLimits> limits = limits_for(miss);
  if (!limits) return decision::AskDevice{};
  limits->room = surplus(limits->room, device_margin);
  limits->host_room = std::min(budget_.room_on_host(), host_spare);
  const Bytes addresses = miss.size + margin_for(*limits);
  const std::optional<Run> run = clean_hole(*miss.area, addresses);
  if (!run) return decision::AddAddresses{addresses};
  return or_refuse(plan_backing(*run, miss.size, *limits, donors_for(miss), table_));
}

Decision Planner::for_slots(const Miss& miss, std::span<const Slot> slots, Bytes least_created) {
  const std::optional<Bytes> room = room_for(miss, miss.size);
  if (!room) return decision::AskDevice{};
  join_across_streams({miss.caller.stream, timeline_.passed(), timeline_.passed()});
  const PlanLimits limits{0, granularity_, kUnlimited, least_created, *room};
  // The copies into the slots run on a stream of their own.
  std::vector<Block*> donors = donors_for(miss);
  std::erase_if(donors, [&](const Block* block) { return block->epoch > timeline_.passed(); });
  std::optional<BackingPlan> plan = plan_slots(slots, limits, donors, table_);
  if (plan && plan->created < least_created) plan.reset();
  return or_refuse(std::move(plan));
}

bool Planner::could_use_fence(const Miss& miss) const {
  return std::ranges::any_of(arena_.spaces().giving_areas(miss.area->backing), [&](Area* area) {
    return share_order(area->space, *miss.space) ? area->has_free_blocks_besides(miss.caller.stream)
                                                 : area->footprint.held > area->footprint.used;
  });
}

Reach Planner::reach_of(const Miss& miss) const {
  Reach reach{miss.caller.stream, timeline_.passed(), std::nullopt};
  // No fence says anything about the order of streams within a graph that replays later.
  if (miss.space->is_eager()) reach.foreign = std::max(reach.passed, miss.will_wait_for);
  return reach;
}

/// A page that is free, but split between streams, cannot move until one stream owns all of it.
bool Planner::join_across_streams(const Reach& reach) {
  bool joined = false;
  for (Area* area : arena_.spaces().giving_areas(Backing::paged)) {
    if (!area->space.is_eager() || !area->has_free_blocks_besides(reach.stream)) continue;
    area->join_free_neighbours(reach.stream, [&](const Block& block) {
      return stream_of(block) == reach.stream || block.epoch <= reach.passed;
    });
    joined = true;
  }
  return joined;
}

/// The smallest hole of at least `size` that can be mapped now.
std::optional<Run> Planner::clean_hole(Area& area, Bytes size) const {
  const Epoch passed = timeline_.passed();
  area.settle_holes(passed);
  for (Block* hole : area.holes()) {
    if (hole->size >= size && hole->epoch <= passed) return Run{hole, size};
  }
  return std::nullopt;
}

/// The bytes that a miss may create. Only at the limit does that include the headroom.
std::optional<Bytes> Planner::room_for(const Miss& miss, Bytes wanted) {
  if (!miss.at_limit) {
    if (const std::optional<Bytes> room = budget_.room_on_credit(wanted)) return room;
  }
  if (!miss.device_free) return std::nullopt;
  return miss.at_limit ? budget_.room_at_limit(std::max(*miss.device_free, miss.proven_free))
                       : budget_.usual_room(*miss.device_free);
}

std::optional<PlanLimits> Planner::limits_for(const Miss& miss) {
  PlanLimits limits;
  if (page_size_) {
    limits.page = limits.smallest_page = round_up(*page_size_, granularity_);
  } else {
    limits.page = std::max(granularity_,
                           std::min(std::bit_floor(miss.size / kPagesPerRequest), kLargestPage));
    limits.smallest_page = granularity_;
  }
  const std::optional<Bytes> room = room_for(miss, miss.size + limits.page);
  if (!room) return std::nullopt;
  limits.room = *room;
  const bool any_size = miss.at_limit || miss.area->size_class == SizeClass::large;
  limits.largest_moved = any_size ? kUnlimited : limits.page;
  limits.allowance = miss.at_limit ? 0 : allowance_for(miss);
  return limits;
}

/// The bytes that may be created while idle pages exist.
Bytes Planner::allowance_for(const Miss& miss) {
  if (!miss.may_move) return kUnlimited;
  if (!miss.space->is_main()) return 0;
  const Footprint& main = miss.space->paged;
  Bytes held = main.held;
  for (const Space& space : arena_.spaces().all()) {
    if (!space.is_main() && space.can_give()) held += space.paged.held - space.paged.used;
  }
  const Bytes peak = std::max(main.peak_used, main.used + miss.size);
  return surplus(slack_.ceiling(slack_share_, peak, point_of(miss)), held);
}

Slack::Point Planner::point_of(const Miss& miss) const {
  return {miss.size, arena_.spaces().main().paged.used,
          arena_.ledger().stats().live_blocks.all.added};
}

/// Other spaces give first, then the smallest blocks, which are the least likely to be asked for.
std::vector<Block*> Planner::donors_for(const Miss& miss) const {
  if (!miss.may_move && !miss.at_limit) return {};
  const Reach reach = reach_of(miss);
  std::vector<Area*> areas = arena_.spaces().giving_areas(Backing::paged);
  // The thread that unspills has that space to itself, with its pages still in place.
  if (miss.space->role == Role::spill && !miss.space->is_present()) {
    std::ranges::copy(miss.space->areas(Backing::paged), std::back_inserter(areas));
  }
  std::vector<Block*> donors;
  for (const Area* area : areas) {
    const bool shares_order = share_order(area->space, *miss.space);
    for (Block* block : area->free_blocks(granularity_)) {
      if (shares_order ? reach.can_take(*block) : block->epoch <= reach.passed) {
        donors.push_back(block);
      }
    }
  }
  std::ranges::stable_sort(donors, {}, [](const Block* block) {
    return std::tuple{area_of(*block).space.is_main(), block->size, block->position};
  });
  return donors;
}

}  // namespace torch_pool
