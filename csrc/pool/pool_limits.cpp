// The budget, reservations and headroom. They act where pages are created and released.

#include "base/process.h"
#include "pool/pool.h"

namespace torch_pool {
namespace {

constexpr Bytes kUsualHeadroom = kGiB;
constexpr Bytes kUsualHeadroomsPerDevice = 16;

/// What stays free of the headroom while spilling: host pages need page tables on the device.
constexpr Bytes kLeastHeadroom = 128 * kMiB;

/// The pool asks the device how much is free at least once for this much growth.
constexpr Bytes kMostCredit = 128 * kMiB;

}  // namespace

Settings Pool::settings() {
  const Lock lock(mutex_);
  return settings_;
}

void Pool::configure(const std::function<void(Settings&)>& change, const Caller& caller) {
  Lock lock(mutex_);
  Settings settings = settings_;
  change(settings);
  if (settings.budget && settings.budget->of(traits_.capacity) < floor_) {
    throw Error("a budget of " + format_size(settings.budget->of(traits_.capacity)) +
                " is less than the " + format_size(floor_) + " reserved; release that first");
  }
  if (floor_ > 0 && settings.virtual_memory != settings_.virtual_memory) {
    throw Error("virtual_memory cannot change while memory is reserved; release that first");
  }
  if (stats_.paused_bytes.current > 0 && settings.virtual_memory != settings_.virtual_memory) {
    throw PauseError("virtual_memory cannot change while memory is paused; resume first");
  }
  apply(settings);
  gate_->set(routes_.assess());
  attempt([&] { shrink_to_limit(lock, caller); });
}

void Pool::apply(const Settings& settings) {
  if (settings.spill != settings_.spill || settings.virtual_memory != settings_.virtual_memory) {
    host_pages_ = Ability::unknown;
  }
  settings_ = settings;
  spill_limit_ = settings.spill.value_or(Quantity{}).of(traits_.capacity);
  slack_ = {};
  credit_ = 0;
  paging_ = settings.virtual_memory && !paging_broken_;
  timeline_.allow_fences(settings.fences);
  limit_ = settings.budget ? settings.budget->of(traits_.capacity) : kUnlimited;
  const Bytes usual = std::min(kUsualHeadroom, traits_.capacity / kUsualHeadroomsPerDevice);
  headroom_ = settings.headroom.value_or(Quantity{usual}).of(traits_.capacity);
  owed_ = std::min(owed_, headroom_);
}

/// A hit never looks at the budget, so idle memory beyond it has to go.
void Pool::shrink_to_limit(Lock& lock, const Caller& caller) {
  if (stats_.held_bytes.all.current <= limit_) return;
  if (has_memory_to_reclaim(kMainPool)) drain(lock, caller.stream, Need::essential);
  release_idle(lock, caller, kMainPool, Need::essential);
}

void Pool::prepare_on_next_miss() {
  const Lock lock(mutex_);
  wants_preparing_ = static_cast<bool>(hooks_.prepare);
}

void Pool::reserve(Bytes size, const Caller& caller) {
  Lock lock(mutex_);
  const auto refusal = [&] {
    Shortage shortage = shortage_of(size);
    shortage.purpose = Purpose::reserve;
    add_details(shortage);
    return OutOfMemory(shortage);
  };
  if (size > surplus(std::min(limit_, traits_.capacity), floor_)) throw refusal();
  // Falling back to plain segments drops the lock and changes what counts, hence the loop.
  while (reservable_bytes() < floor() + size) {
    require_running(*main_);
    Area& area = main_->area(paging_ ? Backing::paged : Backing::plain, SizeClass::large);
    Miss miss{lock, main_->shared_from_this(), &area, size, caller};
    if (with_fallback(miss, &Pool::add_reserved) == nullptr) throw refusal();
  }
  floor_ += size;
}

/// Adds what the floor lacks as one free block, in the smallest pages, which can serve any request.
Block* Pool::add_reserved(Miss& reservation) {
  Miss miss = reservation;
  const Bytes unit = traits_.granularity;
  miss.size = std::max(unit, round_up(surplus(floor() + miss.size, reservable_bytes()), unit));
  miss.at_limit = true;
  if (miss.size > room()) return nullptr;
  if (miss.area->backing == Backing::plain) return add_segment(miss);
  const std::optional<Run> run = clean_hole(*miss.area, miss.size);
  if (!run) return nullptr;
  const PlanLimits limits{unit, unit, 0, miss.size, miss.size};
  const std::optional<BackingPlan> plan = plan_backing(*run, miss.size, limits, {}, pages_);
  return plan ? carry_out(*plan, *run, miss) : nullptr;
}

void Pool::unreserve(Bytes size) {
  const Lock lock(mutex_);
  floor_ -= size;
  for (const auto& [id, space] : spaces_) {
    if (!space->is_paused()) continue;
    const Bytes excess = std::min(space->stash->floor_lent, surplus(floor_lent_, floor_));
    space->stash->floor_lent -= excess;
    floor_lent_ -= excess;
  }
}

/// The bytes held that count towards a reservation: those that ordinary tensors can come to use.
Bytes Pool::reservable_bytes() const {
  if (!paging_) return main_->plain.held;
  Bytes total = stats_.held_bytes.all.current;
  for (const auto& [id, space] : spaces_) total -= space->plain.held;
  return total;
}

Bytes Pool::addresses_left() const {
  return std::min(surplus(traits_.address_budget, addresses_reserved_),
                  addresses_left_to_process());
}

Bytes Pool::room_under_limit() const {
  return surplus(limit_,
                 stats_.held_bytes.all.current + pages_.retired_bytes() + segments_on_order_);
}

Bytes Pool::room() {
  const Bytes under_limit = room_under_limit();
  if (under_limit == 0) return 0;
  const Bytes kept = can_spill() ? std::min(headroom_, kLeastHeadroom) : 0;
  return std::min(under_limit, surplus(driver_->free_memory(), kept));
}

/// The bytes that a miss may create. Only at the limit does that include the headroom.
Bytes Pool::room_for(const Miss& miss, Bytes wanted) {
  if (miss.at_limit) return room();
  const Bytes under_limit = room_under_limit();
  if (std::min(wanted, under_limit) <= credit_) return std::min(credit_, under_limit);
  const Bytes spare = surplus(driver_->free_memory(), headroom_);
  credit_ = std::min(spare, kMostCredit);
  return std::min(spare, under_limit);
}

void Pool::note_growth(const Miss& miss, Bytes size) {
  credit_ = surplus(credit_, size);
  if (!miss.at_limit || size == 0 || headroom_ == 0) return;
  attempt([&] { owed_ = std::min(owed_ + size, surplus(headroom_, driver_->free_memory())); });
}

/// The slow path of a free while headroom is borrowed.
void Pool::start_repaying(Stream stream) {
  const auto has_idle = [&](const Area* area) { return idle_bytes(*area) > 0; };
  if (!gate_->allows(Need::optional) || reservable_bytes() <= floor() ||
      (pending_.empty() && std::ranges::none_of(unpinned_areas(Backing::paged), has_idle))) {
    return;
  }
  attempt([&] {
    if (driver_->is_capturing(stream)) return;
    timeline_.record(Need::optional);
    release_owed_pages();
  });
  if (owed_ > 0 && hooks_.wants_tidying) hooks_.wants_tidying();
}

bool Pool::repay_headroom() {
  const Lock lock(mutex_);
  if (owed_ == 0 || !gate_->allows(Need::optional)) return false;
  return attempt([&] { release_owed_pages(); }) && owed_ > 0 && !timeline_.outstanding().empty();
}

void Pool::release_owed_pages() {
  timeline_.poll(Need::optional);
  collect_pending(Need::optional);
  release_pages(kMainPool, owed_, {});
}

}  // namespace torch_pool
