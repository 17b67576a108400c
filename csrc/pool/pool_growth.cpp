// One attempt to serve a miss without waiting: find a place, and put memory under it.

#include <bit>

#include "pool/pool.h"

namespace torch_pool {
namespace {

constexpr Bytes kLargestPage = 8 * kMiB;
constexpr Bytes kPagesPerRequest = 4;

/// The addresses to reserve at once. Runs cannot cross from one range to the next, so the busiest
/// heap gets a long one; but there may be thousands of graphs, and little room under `ulimit -v`.
Bytes range_size(const Area& area, Bytes capacity, Bytes addresses_left) {
  if (area.size_class == SizeClass::small) return std::min(capacity / 16, addresses_left / 64);
  if (area.space.is_main()) return std::min(4 * capacity, addresses_left / 3);
  return std::min(capacity, addresses_left / 64);
}

/// PyTorch's own sizes, which users of `MemPool` allocators have come to expect.
Bytes segment_size(Bytes request) {
  if (size_class_of(request) == SizeClass::small) return 2 * kMiB;
  return request < 10 * kMiB ? 20 * kMiB : round_up(request, 2 * kMiB);
}

}  // namespace

Block* Pool::try_serve(Miss& miss) {
  require_running(*miss.space);
  Area& area = *miss.area;
  const Reach reach = reach_of(miss);
  if (Block* block = area.best_fit(miss.size, reach.stream)) return block;
  area.settle_holes(reach.passed);
  std::optional<Run> run = cheapest_run(area, miss.size, reach);
  if (run && run->unbacked == 0) {
    timeline_.order_after(reach.stream, miss.will_wait_for);
    return &area.claim(*run->first, run->first->address + miss.size, reach.stream, 0);
  }
  if (area.backing == Backing::plain) return add_segment(miss);
  if (miss.space->is_eager() && join_across_streams(reach)) {
    run = cheapest_run(area, miss.size, reach);
  }
  return add_pages(miss, run);
}

/// A page that is free, but split between streams, cannot move until one stream owns all of it.
bool Pool::join_across_streams(const Reach& reach) {
  bool joined = false;
  for (Area* area : unpinned_areas(Backing::paged)) {
    if (!area->space.is_eager() || !area->has_free_blocks_besides(reach.stream)) continue;
    area->join_free_neighbours(reach.stream, [&](const Block& block) {
      return stream_of(block) == reach.stream || block.epoch <= reach.passed;
    });
    joined = true;
  }
  return joined;
}

Block* Pool::add_segment(Miss& miss) {
  const Bytes size = miss.at_limit ? round_up(miss.size, 2 * kMiB) : segment_size(miss.size);
  if (size > (miss.space->source ? room_under_limit() : room_for(miss, size))) return nullptr;
  std::optional<Address> start;
  if (const std::shared_ptr<SegmentSource> source = miss.space->source) {
    segments_on_order_ += size;
    try {
      const Unlocked unlocked(miss.lock);
      start = source->allocate(size);
    } catch (...) {
      segments_on_order_ -= size;
      throw;
    }
    segments_on_order_ -= size;
  } else {
    start = driver_->allocate_segment(size);
  }
  if (!start) return nullptr;
  note_growth(miss, size);
  ++stats_.activity.segments_allocated;
  miss.area->segment_serials[*start] = static_cast<std::int32_t>(++segments_made_ % INT32_MAX);
  stats_.segments.add(miss.area->size_class, 1);
  add_held(*miss.area, size);
  log(Action::segment_allocate, {*start, size}, *miss.area, miss.caller);
  return &miss.area->add_segment({*start, size}, miss.caller.stream);
}

Block* Pool::add_pages(Miss& miss, std::optional<Run> run) {
  const PlanLimits limits = limits_for(miss);
  const Bytes margin = margin_for(limits);
  const std::vector<Block*> donors = donors_for(miss);
  if (!run) run = add_addresses(*miss.area, miss.size + margin);
  if (!run) return nullptr;
  std::optional<BackingPlan> plan = plan_backing(*run, miss.size, limits, donors, pages_);
  if (!plan && miss.at_limit) {
    // The idle pages may be too large for the holes of the cheapest run.
    run = open_ended_run(*miss.area, miss.size, margin, reach_of(miss));
    if (!run) run = add_addresses(*miss.area, miss.size + margin);
    if (run) plan = plan_backing(*run, miss.size, limits, donors, pages_);
  }
  return run && plan ? carry_out(*plan, *run, miss) : nullptr;
}

/// Room beyond a request for its last page, whether that is new or idle.
Bytes Pool::margin_for(const PlanLimits& limits) { return std::max(limits.page, kLargestPage); }

/// The smallest hole of at least `size` that can be mapped now, or else new addresses.
std::optional<Run> Pool::clean_hole(Area& area, Bytes size) {
  area.settle_holes(timeline_.passed());
  for (Block* hole : area.holes()) {
    if (hole->size >= size && hole->epoch <= timeline_.passed()) return Run{hole, size};
  }
  return add_addresses(area, size);
}

std::optional<Run> Pool::add_addresses(Area& area, Bytes size) {
  const Bytes unit = traits_.granularity;
  const Bytes least = round_up(size, unit);
  const Bytes left = addresses_left();
  if (least > left) return std::nullopt;
  for (Bytes wanted = range_size(area, traits_.capacity, left);; wanted /= 2) {
    wanted = std::max(round_down(wanted, unit), least);
    ++stats_.activity.address_calls;
    if (const std::optional<Address> start = driver_->reserve_addresses(wanted)) {
      addresses_reserved_ += wanted;
      return Run{&area.add_hole({*start, wanted}), size};
    }
    if (wanted == least) return std::nullopt;
  }
}

Block* Pool::carry_out(const BackingPlan& plan, const Run& run, const Miss& miss) {
  timeline_.order_after(miss.caller.stream, miss.will_wait_for);
  if (!pages_.place(plan.placements)) return nullptr;
  paging_proven_ = true;
  note_growth(miss, plan.created);

  Area& area = *miss.area;
  Epoch epoch = 0;
  for (const auto& [block, pages, place] : plan.donations) {
    Area& donor = area_of(*block);
    epoch = std::max(epoch, block->epoch);
    log(Action::unmap, pages, donor, {stream_of(*block), miss.caller.origin});
    donor.punch(*block, pages);
    if (&donor == &area) continue;
    remove_held(donor, pages.size, place);
    add_held(area, pages.size, place);
  }
  add_held(area, plan.created);
  add_held(area, plan.created_on_host, Place::host);
  if (history_.is_active()) {
    for (const Range& range : stretches_of(plan.placements)) {
      log(Action::map, range, area, miss.caller);
    }
  }
  Block& block = area.claim(*run.first, plan.end, miss.caller.stream, epoch);

  if (plan.moved > 0) {
    slack_.note_move(point_of(miss));
    // The holes left behind come free when this passes. Without it they wait for a later one.
    if (!miss.capturing && !timeline_.covers(epoch)) {
      attempt([&] { timeline_.record(Need::optional); });
    }
  }
  return &block;
}

PlanLimits Pool::limits_for(const Miss& miss) {
  const Bytes unit = traits_.granularity;
  PlanLimits limits;
  if (settings_.page_size) {
    limits.page = limits.smallest_page = round_up(*settings_.page_size, unit);
  } else {
    limits.page =
        std::max(unit, std::min(std::bit_floor(miss.size / kPagesPerRequest), kLargestPage));
    limits.smallest_page = unit;
  }
  const bool any_size = miss.at_limit || miss.area->size_class == SizeClass::large;
  limits.largest_moved = any_size ? kUnlimited : limits.page;
  limits.room = room_for(miss, miss.size + limits.page);
  limits.allowance = miss.at_limit ? 0 : allowance_for(miss);
  return limits;
}

/// The bytes that may be created while idle pages exist.
Bytes Pool::allowance_for(const Miss& miss) {
  if (!miss.space->is_main()) return 0;
  Bytes held = main_->paged.held;
  for (const auto& [id, space] : spaces_) {
    if (!space->is_main() && space->can_give()) held += space->paged.held - space->paged.used;
  }
  const Bytes peak = std::max(main_->paged.peak_used, main_->paged.used + miss.size);
  return surplus(slack_.ceiling(settings_.slack, peak, point_of(miss)), held);
}

Slack::Point Pool::point_of(const Miss& miss) const {
  return {miss.size, main_->paged.used, stats_.live_blocks.all.added};
}

/// Other spaces give first, then the smallest blocks, which are the least likely to be asked for.
std::vector<Block*> Pool::donors_for(const Miss& miss) const {
  const Reach reach = reach_of(miss);
  std::vector<Block*> donors;
  for (const Area* area : unpinned_areas(Backing::paged)) {
    const bool shares_order = share_order(area->space, *miss.space);
    for (Block* block : area->free_blocks(traits_.granularity)) {
      if (shares_order ? reach.can_take(*block) : block->epoch <= reach.passed) {
        donors.push_back(block);
      }
    }
  }
  std::ranges::sort(donors, {}, [](const Block* block) {
    return std::tuple{area_of(*block).space.is_main(), block->size, block->address};
  });
  return donors;
}

}  // namespace torch_pool
