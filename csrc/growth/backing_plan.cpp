#include "growth/backing_plan.h"

#include <algorithm>
#include <map>

namespace torch_pool {
namespace {

/// Hands out the donors' idle pages in one place, one at a time, each block's from the top down.
class IdlePages {
 public:
  IdlePages(const std::vector<Block*>& donors, const PageTable& pages, Range spared, Place place,
            Bytes largest)
      : next_donor_(donors.begin()),
        last_donor_(donors.end()),
        pages_(pages),
        spared_(spared),
        place_(place),
        largest_(largest) {}

  std::optional<Donation> take(Bytes at_most) {
    if (const auto above = passed_over_.upper_bound(at_most); above != passed_over_.begin()) {
      return passed_over_.extract(passed_over_.lower_bound(std::prev(above)->first)).mapped();
    }
    while (const std::optional<Donation> page = next()) {
      if (page->pages.size <= at_most) return page;
      passed_over_.emplace(page->pages.size, *page);
    }
    return std::nullopt;
  }

  /// Of those that `take` found too large.
  std::optional<Donation> take_smallest() {
    if (passed_over_.empty()) return std::nullopt;
    return passed_over_.extract(passed_over_.begin()).mapped();
  }

 private:
  std::optional<Donation> next() {
    for (;;) {
      while (rest_.pages.size == 0) {
        if (next_donor_ == last_donor_) return std::nullopt;
        rest_ = {*next_donor_, pages_.whole_pages_in((*next_donor_)->range())};
        ++next_donor_;
      }
      const std::optional<Home> home = pages_.last_home_in(rest_.pages, largest_);
      rest_.pages.size = home ? home->range.start - rest_.pages.start : 0;
      if (home && home->place == place_ && !home->range.overlaps(spared_)) {
        return Donation{rest_.block, home->range, place_};
      }
    }
  }

  std::vector<Block*>::const_iterator next_donor_;
  std::vector<Block*>::const_iterator last_donor_;
  const PageTable& pages_;
  Range spared_;
  Place place_;
  Bytes largest_;
  Donation rest_;
  std::multimap<Bytes, Donation> passed_over_;
};

/// The size of a new page for `needed` more bytes of a hole that has `space` left.
Bytes new_page_size(const PlanLimits& limits, Bytes needed, Bytes space, Bytes room) {
  Bytes size = limits.page;
  if (limits.fits_exactly) {
    size = std::clamp(round_down(needed, limits.smallest_page), limits.smallest_page, size);
  }
  while (size > limits.smallest_page &&
         ((size / 2 >= needed && !limits.grows_ahead) || size > room)) {
    size = round_up(size / 2, limits.smallest_page);
  }
  return std::min(size, space);
}

void join_adjacent(std::vector<Donation>& donations) {
  std::ranges::sort(donations, std::greater{}, [](const Donation& d) { return d.pages.start; });
  std::vector<Donation> joined;
  for (const Donation& donation : donations) {
    if (!joined.empty() && joined.back().block == donation.block &&
        joined.back().place == donation.place &&
        joined.back().pages.start == donation.pages.end()) {
      joined.back().pages = {donation.pages.start, donation.pages.size + joined.back().pages.size};
    } else {
      joined.push_back(donation);
    }
  }
  donations = std::move(joined);
}

/// Where pages come from, in one place, and how many more of them may be created.
struct Supply {
  Place place;
  IdlePages idle;
  Bytes room;
  Bytes allowance;
  Bytes& created;
};

/// Adds one page at the start of `space`, for `needed` more bytes. False if there is none.
bool add_page(BackingPlan& plan, Supply& supply, const PlanLimits& limits, const Area& area,
              Range space, Bytes needed) {
  const Bytes room = supply.room - supply.created;
  const Bytes fresh = new_page_size(limits, needed, space.size, room);
  std::optional<Donation> donation;
  if (fresh > room || supply.created + fresh > supply.allowance) {
    donation = supply.idle.take(std::min(space.size, limits.largest_moved));
  }
  if (donation) {
    plan.placements.push_back({{space.start, donation->pages.size},
                               donation->pages.start,
                               supply.place,
                               &area,
                               &area_of(*donation->block)});
    plan.donations.push_back(*donation);
    plan.moved += donation->pages.size;
  } else if (fresh <= room) {
    plan.placements.push_back({{space.start, fresh}, std::nullopt, supply.place, &area});
    supply.created += fresh;
  } else {
    return false;
  }
  plan.end = std::max(plan.end, plan.placements.back().to.end());
  return true;
}

}  // namespace

std::optional<BackingPlan> plan_backing(const Run& run, Bytes size, const PlanLimits& limits,
                                        const std::vector<Block*>& donors, const PageTable& pages) {
  const Range request{run.first->address, size};
  BackingPlan plan;
  plan.first = run.first;
  plan.end = request.end();
  Supply device{Place::device,
                {donors, pages, request, Place::device, limits.largest_moved},
                limits.room,
                limits.allowance,
                plan.created};
  Supply host{Place::host,
              {donors, pages, request, Place::host, limits.largest_moved},
              limits.host_room.value_or(0),
              0,
              plan.created_on_host};
  for (const Block* block = run.first; block != nullptr && block->address < request.end();
       block = block->after) {
    if (!block->is_hole()) continue;
    const Address needed_end = std::min(block->end(), request.end());
    for (Address at = block->address; at < needed_end; at = plan.placements.back().to.end()) {
      const Range space{at, block->end() - at};
      if (!add_page(plan, device, limits, area_of(*block), space, needed_end - at) &&
          !(limits.host_room &&
            add_page(plan, host, limits, area_of(*block), space, needed_end - at))) {
        return std::nullopt;
      }
    }
  }
  join_adjacent(plan.donations);
  return plan;
}

std::optional<BackingPlan> plan_slots(std::span<const Slot> slots, PlanLimits limits,
                                      const std::vector<Block*>& donors, const PageTable& pages) {
  BackingPlan plan;
  Supply supply{
      Place::device, {donors, pages, {}, Place::device, kUnlimited}, limits.room, 0, plan.created};
  for (const auto& [range, page, area] : slots) {
    limits.page = page;
    for (Address at = range.start; at < range.end(); at = plan.placements.back().to.end()) {
      supply.allowance = plan.created < limits.allowance ? kUnlimited : 0;
      const Range space{at, range.end() - at};
      if (!add_page(plan, supply, limits, *area, space, space.size)) return std::nullopt;
    }
  }
  join_adjacent(plan.donations);
  return plan;
}

std::optional<BackingPlan> plan_loan(Block& hole, Bytes size, Bytes granularity,
                                     const std::vector<Block*>& donors, const PageTable& pages) {
  IdlePages idle(donors, pages, {}, Place::device, kUnlimited);
  std::vector<Donation> chosen;
  for (Bytes needed = round_up(size, granularity); needed > 0;) {
    std::optional<Donation> page = idle.take(needed);
    if (!page) page = idle.take_smallest();
    if (!page) return std::nullopt;
    needed = surplus(needed, chosen.emplace_back(*page).pages.size);
  }
  BackingPlan plan;
  plan.first = &hole;
  plan.end = hole.address;
  plan.loan = size;
  join_adjacent(plan.donations = std::move(chosen));
  for (const Donation& donation : plan.donations) {
    for (const Home& home : pages.homes_in(donation.pages)) {
      plan.placements.push_back({{plan.end, home.range.size}, home.range.start});
      plan.end = plan.end + home.range.size;
    }
  }
  plan.moved = plan.end - hole.address;
  return plan.end <= hole.end() ? std::optional(plan) : std::nullopt;
}

std::vector<Range> stretches_of(std::span<const Placement> placements) {
  std::vector<Range> stretches;
  for (const Placement& placement : placements) append_joined(stretches, placement.to);
  return stretches;
}

}  // namespace torch_pool
