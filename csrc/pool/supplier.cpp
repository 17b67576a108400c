#include "pool/supplier.h"

namespace torch_pool {
namespace {

/// How often an attempt is made again because other threads had memory in transit meanwhile.
constexpr int kMostRaces = 4;

/// Notes a stream as an owner both before and after it is given memory, since a trim in between may
/// forget it.
class Owner {
 public:
  Owner(DeviceStreams& streams, Stream stream) : streams_(streams), stream_(stream) {
    streams_.note(stream_);
  }
  Owner(const Owner&) = delete;
  Owner& operator=(const Owner&) = delete;
  ~Owner() { streams_.note(stream_); }

 private:
  DeviceStreams& streams_;
  Stream stream_;
};

}  // namespace

/// Turns to plain segments if virtual memory is missing, or fails before it has ever worked.
template <typename Attempt>
auto Supplier::with_fallback(Miss& miss, const Attempt& attempt) {
  if (miss.area->backing == Backing::paged && !parts_.pages.driver.traits().has_virtual_memory) {
    fall_back_to_plain(miss, "the device does not support it");
  }
  try {
    return attempt();
  } catch (const DriverError& error) {
    const bool unsupported = error.cause() == DriverError::Cause::unsupported;
    if (miss.area->backing == Backing::plain ||
        (parts_.grower.paging_has_worked() && !unsupported)) {
      throw;
    }
    fall_back_to_plain(miss, error.what());
    return attempt();
  }
}

void Supplier::fall_back_to_plain(Miss& miss, const std::string& reason) {
  Arena::Lock lock = parts_.arena.lock();
  miss.area = &miss.space->area(Backing::plain, miss.area->size_class);
  if (!parts_.arena.break_paging()) return;
  lock.unlock();
  hooks_.warn("torch_pool cannot use virtual memory management on GPU " +
              std::to_string(parts_.pages.driver.traits().ordinal) + " (" + reason +
              "). It falls back to plain cudaMalloc segments, which fragment more. Run"
              " `torch-pool doctor` for advice.");
}

/// Memory that another thread has set aside is invisible to an attempt, so a failure counts only
/// once there was none.
template <typename Attempt>
auto Supplier::despite_other_threads(const Attempt& attempt) {
  Transit& transit = parts_.arena.transit();
  for (int races = 0;; ++races) {
    const Transit::Moment start = transit.now();
    auto result = attempt();
    if (result || races == kMostRaces || !transit.wait_for_others_since(start)) return result;
  }
}

/// Repeats an attempt for as long as other jobs make room. The attempt may change `need`.
template <typename Attempt>
auto Supplier::with_neighbours(const Need& need, const Attempt& attempt) {
  for (int failures = 1;; ++failures) {
    auto result = despite_other_threads(attempt);
    if (result) return result;
    Need unmet = need;
    unmet.failures = failures;
    const Help help = hooks_.ask_neighbours(unmet);
    if (help == Help::none) return result;
    if (help == Help::all_there_is) return despite_other_threads(attempt);
  }
}

Receipt Supplier::allocate(const Request& request) {
  const DeviceTraits& traits = parts_.pages.driver.traits();
  if (request.size > traits.address_budget) fail(request.size, request.caller);
  auto [space, area] = parts_.arena.locate(request);
  Miss miss{std::move(space), area, block_size(request.size), request.caller};
  Arena::Lock lock = parts_.arena.lock();
  const Bytes spill_limit = parts_.pages.budget.spill_limit();
  lock.unlock();
  // A user's allocator may have more than the device does, such as managed memory.
  if (miss.size > traits.capacity + spill_limit && !miss.space->source)
    fail(miss.size, miss.caller);

  before_miss();
  const Owner owner(*parts_.order.streams, miss.caller.stream);
  miss.capturing = parts_.order.driver.is_capturing(miss.caller.stream);
  if (const std::optional<Receipt> receipt = serve(miss, request)) return *receipt;
  lock.lock();
  const Spilling spilling{parts_.spiller.suits(miss),
                          parts_.spiller.may_spill(miss) ? spill_limit : 0};
  lock.unlock();
  fail(miss.size, miss.caller, spilling);
}

void Supplier::before_miss() {
  collect_shared();
  if (wants_preparing_) {
    hooks_.prepare();
    wants_preparing_ = false;
  }
  parts_.spiller.probe();
  give_warnings();
}

void Supplier::give_warnings() {
  const std::chrono::nanoseconds moving(parts_.activity.read().move_nanoseconds);
  Arena::Lock lock = parts_.arena.lock();
  const std::optional<std::string> complaint = parts_.arena.ledger().take_complaint();
  const std::optional<double> share = move_cost_.check(MoveCost::Clock::now(), moving);
  const MoveCause cause = parts_.planner.move_cause();
  lock.unlock();
  if (share) hooks_.warn(describe_move_cost(parts_.pages.driver.traits().ordinal, *share, cause));
  if (complaint)
    hooks_.warn("An observer of torch_pool's allocations failed, and was ignored: " + *complaint);
}

void Supplier::collect_shared() const {
  if (parts_.exports.any() && hooks_.collect_shared) hooks_.collect_shared();
}

std::optional<Receipt> Supplier::serve(Miss& miss, const Request& request) {
  const auto is_spilling = [&] {
    const Arena::Lock lock = parts_.arena.lock();
    return parts_.arena.ledger().on_host() > 0;
  };
  const auto own_remedies = [&] {
    return with_fallback(miss, [&] { return try_ladder(miss, request); });
  };
  const auto can_spill = [&] {
    const Arena::Lock lock = parts_.arena.lock();
    return parts_.spiller.suits(miss);
  };
  const auto spill = [&] {
    const bool could_ever_fit =
        offloads_ && parts_.inspector.shortage(miss.size, Purpose::allocate).could_ever_fit();
    while (!miss.capturing && shed(miss.size, ShedFor::request)) {
      if (auto receipt = despite_other_threads(own_remedies)) return receipt;
    }
    // A request that cannot spill, as in a region, has others make way.
    while (!miss.capturing && !can_spill() && could_ever_fit && shed(miss.size, ShedFor::budget)) {
      if (auto receipt = despite_other_threads(own_remedies)) return receipt;
    }
    if (auto receipt = parts_.spiller.serve(miss, request)) return receipt;
    // Host pages that are only kept for later may be what uses up the limit.
    return offloads_ && parts_.residence.release_spare_host_pages(miss.caller)
               ? parts_.spiller.serve(miss, request)
               : std::nullopt;
  };
  const Need need{miss.size, miss.caller, Purpose::allocate, miss.capturing};
  hooks_.await_turn(need);
  Remedy remedy;
  do {
    if (auto receipt = with_neighbours(need, own_remedies)) return receipt;
    // Host pages are already in use, so the user's hooks ran and did not free enough. Do not run
    // them again for each later request; spill at once.
    if (auto receipt = is_spilling() ? spill() : std::nullopt) return receipt;
  } while (recover(remedy, miss.size, Purpose::allocate));
  return despite_other_threads(spill);
}

std::optional<Receipt> Supplier::try_ladder(Miss& miss, const Request& request) {
  if (auto receipt = parts_.ladder.catch_up(miss, request)) return receipt;
  parts_.inspector.note_miss();
  return parts_.ladder.climb(miss, request);
}

void Supplier::set_shedder(Shedder shedder) {
  auto other = shedder ? std::make_shared<const Shedder>(std::move(shedder)) : nullptr;
  const Arena::Lock lock = parts_.arena.lock();
  shedder_.swap(other);
}

bool Supplier::shed(Bytes size, ShedFor reason) {
  Arena::Lock lock = parts_.arena.lock();
  const std::shared_ptr<const Shedder> shedder = offloads_ ? shedder_ : nullptr;
  const Bytes most = std::min(parts_.pages.budget.limit(), parts_.pages.driver.traits().capacity);
  const bool could_help = !parts_.order.captures.any() && parts_.arena.is_paging() &&
                          (reason == ShedFor::budget || size <= most);
  lock.unlock();
  return shedder && could_help && (*shedder)(size, reason);
}

bool Supplier::shed_to_limit() {
  Arena::Lock lock = parts_.arena.lock();
  const Bytes excess = surplus(parts_.arena.ledger().held(), parts_.pages.budget.limit());
  lock.unlock();
  return excess > 0 && shed(excess, ShedFor::budget);
}

void Supplier::reserve(Bytes size, const Caller& caller) {
  Need need{size, caller, Purpose::reserve};
  hooks_.await_turn(need);
  const auto attempt = [&] {
    if (try_reserve(size, caller)) return true;
    const Arena::Lock lock = parts_.arena.lock();
    need.size = surplus(parts_.pages.budget.floor() + size, parts_.arena.reservable_bytes());
    return false;
  };
  while (!with_neighbours(need, attempt)) {
    if (!hooks_.release_inherited()) throw error_for(size, Purpose::reserve);
  }
}

/// Adds what the floor lacks as one free block.
bool Supplier::try_reserve(Bytes size, const Caller& caller) {
  Arena& arena = parts_.arena;
  Budget& budget = parts_.pages.budget;
  const DeviceTraits& traits = parts_.pages.driver.traits();
  const Caller owner{parts_.order.lasting_or_default(caller.stream), caller.origin};
  const auto is_allowed = [&] {
    return size <= surplus(std::min(budget.limit(), traits.capacity), budget.reserved());
  };
  const auto missing = [&] { return surplus(budget.floor() + size, arena.reservable_bytes()); };
  // Other threads may release pages, and a fallback to plain segments changes what counts.
  for (;;) {
    Arena::Lock lock = arena.lock_settled(arena.spaces().main());
    if (!is_allowed()) return false;
    if (missing() == 0) {
      budget.reserve(size);
      return true;
    }
    Space& main = arena.spaces().main();
    Area& area = main.area(arena.is_paging() ? Backing::paged : Backing::plain, SizeClass::large);
    Miss miss{main.shared_from_this(), &area, round_up(missing(), traits.granularity), owner, true};
    lock.unlock();
    bool reserved = false;
    const Grower::Steps steps{[&] { return parts_.planner.for_reservation(miss); },
                              [&](Block* /*block*/, Address /*start*/) {
                                reserved = is_allowed() && missing() == 0;
                                if (reserved) budget.reserve(size);
                              }};
    const auto grow = [&] {
      return parts_.grower.grow(miss, steps) ||
             (parts_.grower.find_unreported(miss, miss.size) && parts_.grower.grow(miss, steps));
    };
    if (!with_fallback(miss, grow) || reserved) return reserved;
  }
}

Bytes Supplier::resume(Tag tag, const Caller& caller) {
  collect_shared();
  Pauser::Attempt attempt;
  Need need{0, caller, Purpose::resume};
  const auto own_remedies = [&] {
    attempt = parts_.pauser.try_resume(tag, caller);
    need.size = attempt.needed;
    return attempt.resumed;
  };
  Remedy remedy;
  do {
    if (with_neighbours(need, own_remedies)) return attempt.needed;
  } while (recover(remedy, attempt.needed, Purpose::resume));
  throw error_for(attempt.needed, Purpose::resume);
}

bool Supplier::recover(Remedy& remedy, Bytes size, Purpose purpose) const {
  if (hooks_.release_inherited()) return true;
  if (!hooks_.recover) return false;
  if (!remedy) remedy = hooks_.recover();
  return remedy(parts_.inspector.shortage(size, purpose));
}

OutOfMemory Supplier::error_for(Bytes size, Purpose purpose, Spilling spilling) const {
  Shortage shortage = parts_.inspector.shortage(size, purpose);
  shortage.spilling = spilling;
  shortage.has_waited = waits_;
  parts_.inspector.add_details(shortage);
  if (hooks_.list_neighbours) shortage.neighbours = hooks_.list_neighbours();
  return OutOfMemory(shortage);
}

void Supplier::fail(Bytes size, const Caller& caller, Spilling spilling) {
  const OutOfMemory error = error_for(size, Purpose::allocate, spilling);
  if (hooks_.failed) hooks_.failed(error.shortage());
  parts_.activity.count(&Activity::failures);
  const Arena::Lock lock = parts_.arena.lock();
  parts_.arena.log(Action::out_of_memory, {Address{error.shortage().device_free}, size},
                   parts_.arena.spaces().main().area(Backing::paged, size_class_of(size)), caller);
  throw OutOfMemory(error);
}

}  // namespace torch_pool
