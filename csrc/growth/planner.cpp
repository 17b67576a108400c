#include "growth/planner.h"

#include "base/hash.h"

namespace torch_pool {
namespace {

/// Not all of a free block is whole pages.
constexpr Bytes kListedPerRequested = 4;

/// PyTorch's own sizes, which users of `MemPool` allocators have come to expect.
Bytes segment_size(Bytes request) {
  if (size_class_of(request) == SizeClass::small) return 2 * kMiB;
  return request < 10 * kMiB ? 20 * kMiB : round_up(request, 2 * kMiB);
}

/// Room beyond a request for its last page, whether that is new or idle.
Bytes margin_for(const PlanLimits& limits) {
  return std::max(limits.page, PageSizes::kUsualLargest);
}

bool suits_private_page(const Miss& miss) {
  return miss.space->is_main() && miss.area->backing == Backing::paged &&
         miss.area->size_class == SizeClass::large;
}

Decision or_refuse(std::optional<BackingPlan> plan) {
  if (plan) return std::move(*plan);
  return decision::Refuse{};
}

}  // namespace

void Planner::apply(const Settings& settings) {
  page_sizes_.choose(settings.page_size, budget_.total());
  regrowth_.forget();
  moves_.set_slack(settings.slack);
  moves_.start_again();
}

void Planner::note_trim(Bytes released, Bytes need) {
  regrowth_.note_trim(released, need);
  // A job that empties the cache after every step goes on paying for the same moves.
  if (!regrowth_.is_under_way()) moves_.start_again();
}

Decision Planner::for_request(const Miss& miss) {
  Area& area = *miss.area;
  const Reach reach = reach_of(miss);
  if (Block* block = area.best_fit(miss.size, reach.stream)) return decision::Reuse{block};
  if (is_regrowing(miss)) {
    Decision own = with_private_page(miss);
    if (!std::holds_alternative<decision::Refuse>(own)) return own;
  }
  area.merge_clean_holes(reach.passed, reach.enough);
  std::optional<Run> run = cheapest_run(area, miss.size, reach);
  if (run && run->unbacked == 0) return or_refuse(plan_backing(*run, miss.size, {}, {}, table_));
  if (area.backing == Backing::plain) return with_segment(miss);
  if (miss.space->is_eager() && join_across_streams(reach, miss.at_limit)) {
    run = cheapest_run(area, miss.size, reach);
  }
  return with_pages(miss, run);
}

bool Planner::is_regrowing(const Miss& miss) const {
  return regrowth_.is_under_way() && !page_sizes_.is_chosen() && suits_private_page(miss);
}

Block* Planner::in_private_page(const Miss& miss) const {
  if (!suits_private_page(miss) || !miss.space->has_private_pages()) return nullptr;
  Block* block = miss.space->private_page_area().best_fit(miss.size, miss.caller.stream);
  // The rest of a page that is in use is of no good to anything else.
  if (block == nullptr || table_.whole_pages_in(block->range()).size == 0) return block;
  const bool suits = block->size == round_up(miss.size, granularity_) || regrowth_.may_split();
  return is_regrowing(miss) && suits ? block : nullptr;
}

Decision Planner::with_private_page(const Miss& miss) {
  const Bytes segment = round_up(segment_size(miss.size), granularity_);
  const std::optional<Bytes> room = room_for(miss, regrowth_.knows_limit() ? segment : kUnlimited);
  if (!room) return decision::AskDevice{};
  if (!regrowth_.knows_limit()) regrowth_.set_limit(arena_.ledger().held() + *room);
  const Bytes page = regrowth_.may_split() ? segment : regrowth_.private_page_for(miss.size);
  if (page == 0 || page > *room || !miss.may_borrow ||
      (moves_.has_chosen_slack() && page > allowance_for(miss))) {
    return decision::Refuse{};
  }
  // A hole stays on each side, so that the block never merges with another.
  Area& area = miss.space->private_page_area();
  const Bytes addresses = page + (2 * granularity_);
  const std::optional<Run> run = clean_hole(area, addresses);
  if (!run) return decision::AddAddresses{&area, addresses};
  Block& hole = area.withdraw(*run->first, {run->first->address + granularity_, page});
  area.restore(hole);
  regrowth_.note_private_page(miss.size);
  return or_refuse(plan_backing({&hole, page}, page, {page, page, 0, page, page}, {}, table_));
}

Bytes Planner::private_pages_to_release(const Miss& miss) {
  Space& main = arena_.spaces().main();
  if (miss.area->backing != Backing::paged || !main.has_private_pages()) return 0;
  const Bytes allowed = regrowth_.is_under_way() && !moves_.has_chosen_slack()
                            ? surplus(regrowth_.ceiling(), arena_.ledger().held())
                            : allowance_for(miss);
  const Bytes wanted = miss.at_limit ? miss.size : surplus(miss.size, allowed);
  const auto is_idle = [&](const Block* block) {
    return table_.whole_pages_in(block->range()).size > 0;
  };
  const Area& area = main.private_page_area();
  return wanted > 0 && std::ranges::any_of(area.free_blocks(granularity_), is_idle) ? wanted : 0;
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
  if (!run) return decision::AddAddresses{miss.area, miss.size + margin};
  const bool only_grows = std::min(limits->allowance, limits->room) >= run->unbacked + limits->page;
  const std::vector<Block*> donors = only_grows ? std::vector<Block*>{} : donors_for(miss);
  std::optional<BackingPlan> plan = plan_backing(*run, miss.size, *limits, donors, table_);
  if (!plan && miss.at_limit) {
    // The idle pages may be too large for the holes of the cheapest run.
    run = open_ended_run(*miss.area, miss.size, margin, reach_of(miss));
    if (!run) return decision::AddAddresses{miss.area, miss.size + margin};
    plan = plan_backing(*run, miss.size, *limits, donors, table_);
  }
  if (plan && plan->moved > 0) {
    moves_.note_choice(miss.at_limit || limits->room < run->unbacked);
    Decision loan = with_loan(miss, donors, limits->room);
    if (!std::holds_alternative<decision::Refuse>(loan)) return loan;
  }
  return or_refuse(std::move(plan));
}

/// Refuses if the pages should move for good instead.
Decision Planner::with_loan(const Miss& miss, const std::vector<Block*>& donors, Bytes room) {
  // A graph must find its pages where they were, and a small block would waste most of one.
  if (!miss.space->is_main() || miss.capturing || miss.area->size_class == SizeClass::small ||
      !miss.may_borrow || !moves_.wants_loan(miss.point, miss.size)) {
    return decision::Refuse{};
  }
  Area& area = miss.space->loan_area();
  Bytes idle = 0;
  for (const Block* block : donors) {
    const Bytes size = table_.whole_pages_in(block->range()).size;
    // No hit can find the pages that a spill, a graph or a permanent loan has left, until they
    // move.
    if (size > 0 && (block->heap == &area || !area_of(*block).space.is_main()))
      return decision::Refuse{};
    idle += size;
  }
  // A loan takes whole pages only, so it may need a few more than a move would.
  if (const Bytes missing = round_up(surplus(miss.size, idle), page_sizes_.smallest());
      missing > 0) {
    const Footprint& main = miss.space->paged;
    const Bytes ceiling = moves_.ceiling_for_loans(main.peak_used);
    if (missing > room || main.held + missing > ceiling) return decision::Refuse{};
    Decision growth = with_new_pages(*miss.area, missing, page_sizes_.smallest());
    if (auto* plan = std::get_if<BackingPlan>(&growth)) plan->only_adds = true;
    return growth;
  }
  const Bytes addresses = miss.size + PageSizes::kUsualLargest;
  const std::optional<Run> run = clean_hole(area, addresses);
  if (!run) return decision::AddAddresses{&area, addresses};
  return or_refuse(plan_loan(*run->first, miss.size, granularity_, donors, table_));
}

Decision Planner::for_reservation(const Miss& miss) {
  const std::optional<Bytes> room = room_for(miss, miss.size);
  if (!room) return decision::AskDevice{};
  if (miss.size > *room) return decision::Refuse{};
  if (miss.area->backing == Backing::plain) return decision::AddSegment{miss.size};
  return with_new_pages(*miss.area, miss.size, granularity_);
}

/// One free block of `size`, all in new pages of size `page`.
Decision Planner::with_new_pages(Area& area, Bytes size, Bytes page) const {
  const std::optional<Run> run = clean_hole(area, size);
  if (!run) return decision::AddAddresses{&area, size};
  return or_refuse(plan_backing(*run, size, {page, page, 0, size, size}, {}, table_));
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
  if (!run) return decision::AddAddresses{miss.area, addresses};
  return or_refuse(plan_backing(*run, miss.size, *limits, donors_for(miss), table_));
}

Decision Planner::for_slots(const Miss& miss, std::span<const Slot> slots, Bytes least_created) {
  const std::optional<Bytes> room = room_for(miss, miss.size);
  if (!room) return decision::AskDevice{};
  join_across_streams({miss.caller.stream, timeline_.passed(), timeline_.passed()});
  const PlanLimits limits{0, granularity_, kUnlimited, miss.may_move ? least_created : kUnlimited,
                          *room};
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

bool Planner::wants_fence(const Miss& miss) const {
  const Stream stream = miss.caller.stream;
  const Bytes enough = reach_of(miss).enough;
  for (const Area* area : arena_.spaces().giving_areas(miss.area->backing)) {
    const bool shares_order = share_order(area->space, *miss.space);
    const auto needs_one = [&](const Block* block) {
      return block != nullptr && (!shares_order || stream_of(*block) != stream) &&
             !timeline_.covers(block->epoch);
    };
    if (shares_order && !area->has_free_blocks_besides(stream)) continue;
    const bool is_small = area->size_class == SizeClass::small;
    if (std::ranges::any_of(area->free_blocks(is_small ? granularity_ : 0, enough), needs_one))
      return true;
    for (const auto& [owner, lane] : area->lanes()) {
      if (area == miss.area && needs_one(lane.blocks.best_fit(miss.size))) return true;
    }
  }
  return false;
}

bool Planner::wants_smaller_pages(const Miss& miss) {
  if (miss.area->backing != Backing::paged || miss.area->size_class != SizeClass::small)
    return false;
  const Bytes page = page_sizes_.smallest();
  if (!miss.at_limit && allowance_for(miss) >= page) return false;
  bool has_large = false;
  for (const Block* block : donors_for(miss)) {
    const Range pages = table_.whole_pages_in(block->range());
    if (table_.last_home_in(pages, page)) return false;
    has_large = has_large || pages.size > 0;
  }
  return has_large;
}

Reach Planner::reach_of(const Miss& miss) const {
  Reach reach{miss.caller.stream, timeline_.passed(), std::nullopt};
  // No fence says anything about the order of streams within a graph that replays later.
  if (miss.space->is_eager()) reach.foreign = std::max(reach.passed, miss.will_wait_for);
  // Only the limit is worth a search of every block.
  if (!miss.at_limit) reach.enough = kListedPerRequested * miss.size;
  return reach;
}

/// A page that is free, but split between streams, cannot move until one stream owns all of it.
bool Planner::join_across_streams(const Reach& reach, bool small_too) {
  bool joined = false;
  for (Area* area : arena_.spaces().giving_areas(Backing::paged)) {
    if (!area->space.is_eager() || !area->has_free_blocks_besides(reach.stream)) continue;
    // Small blocks can be very many, and seldom make up a page.
    if (area->size_class == SizeClass::small && !small_too) continue;
    area->join_free_neighbours(
        reach.stream,
        [&](const Block& block) {
          return stream_of(block) == reach.stream || block.epoch <= reach.passed;
        },
        reach.enough);
    joined = true;
  }
  return joined;
}

/// The smallest hole of at least `size` that can be mapped now.
std::optional<Run> Planner::clean_hole(Area& area, Bytes size) const {
  const Epoch passed = timeline_.passed();
  area.merge_clean_holes(passed);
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
  PlanLimits limits{page_sizes_.for_request(miss.size), page_sizes_.smallest()};
  const bool may_be_large =
      !miss.at_limit && miss.space->is_main() && miss.area->size_class == SizeClass::large;
  const Bytes shared_page = !miss.at_limit && is_regrowing(miss) ? regrowth_.shared_page() : 0;
  const Bytes own_page = may_be_large && shared_page == 0 ? page_sizes_.for_lasting() : 0;
  const std::optional<Bytes> room =
      room_for(miss, own_page > 0 ? kUnlimited : miss.size + std::max(limits.page, shared_page));
  if (!room) return std::nullopt;
  limits.room = *room;
  if (shared_page > 0) {
    limits.page = shared_page;
    limits.grows_ahead = true;
  } else if (own_page > 0 && *room > arena_.ledger().held()) {
    limits.page = own_page;
    limits.fits_exactly = true;
  }
  const bool any_size = miss.at_limit || miss.area->size_class == SizeClass::large;
  limits.largest_moved = any_size ? kUnlimited : limits.page;
  limits.allowance = miss.at_limit ? 0 : allowance_for(miss);
  return limits;
}

/// The bytes that may be created while idle pages exist.
Bytes Planner::allowance_for(const Miss& miss) {
  if (!miss.may_move) return kUnlimited;
  if (!miss.space->is_main()) return moves_.prefers_growth() ? kUnlimited : 0;
  const Footprint& main = miss.space->paged;
  Bytes held = main.held;
  for (const Space& space : arena_.spaces().all()) {
    if (!space.is_main() && space.can_give()) held += space.paged.held - space.paged.used;
  }
  const Bytes peak = std::max(main.peak_used, main.used + miss.size);
  return surplus(moves_.ceiling(peak, miss.size), held);
}

// Small tensors are left out, because many a loop keeps one more of them after each step.
Point Planner::point_of(Bytes size) const {
  // A job that offloads has much the same bytes on the device in each of its layers, so what has
  // left tells them apart. It weighs more, or a tensor that leaves would cancel itself out.
  const Bytes used =
      arena_.ledger().stats().live_bytes.of(SizeClass::large).current + (3 * arena_.away_bytes());
  return Point{scattered(size) ^ used};
}

/// Other spaces give first, then the smallest blocks, which are the least likely to be asked for.
std::vector<Block*> Planner::donors_for(const Miss& miss) const {
  if (!miss.may_move && !miss.at_limit) return {};
  const Reach reach = reach_of(miss);
  std::vector<Area*> areas = arena_.spaces().giving_areas(Backing::paged);
  for (const Space* space : miss.own_spaces) {
    std::ranges::copy(space->areas(Backing::paged), std::back_inserter(areas));
  }
  std::vector<Block*> donors;
  for (const Area* area : areas) {
    const bool shares_order = share_order(area->space, *miss.space);
    // A large private page is released and not moved, unless a reservation forbids that.
    const bool keeps_large_pages = has_private_pages(*area) && budget_.floor() == 0;
    for (Block* block : area->free_blocks(granularity_, reach.enough)) {
      if (keeps_large_pages && block->size > PageSizes::kLargestShared) continue;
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
