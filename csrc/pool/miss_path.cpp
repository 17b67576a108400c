#include "pool/miss_path.h"

#include "base/on_exit.h"

namespace torch_pool {
namespace {

/// How often a step is tried again because other threads had memory in transit meanwhile.
constexpr int kMostRaces = 4;
/// A shed may let go of a tensor that the job still holds, and the next one may do better.
constexpr int kMostFruitlessSheds = 16;

}  // namespace

Receipt MissPath::allocate(const Request& request) {
  // From the cheapest to the most intrusive, as docs/design.md gives them.
  static constexpr std::array kRemedies{
      &MissPath::take_free_block,
      &MissPath::move_or_grow,
      // At the limit.
      &MissPath::borrow_headroom,
      &MissPath::wait_on_stream,
      &MissPath::borrow_from_mem_pool,
      &MissPath::wait_on_host,
      &MissPath::wait_for_other_threads,
      &MissPath::ask_neighbours,
      &MissPath::run_hooks_unless_on_host,
      &MissPath::offload,
      &MissPath::spill,
      &MissPath::run_hooks,
  };

  const DeviceTraits& traits = pages_.driver.traits();
  if (request.size > traits.address_budget) fail(request.size, request.caller);
  auto [space, area] = arena_.locate(request);
  const Bytes size = block_size(request.size);
  const Bytes spill_limit = arena_.lock()->budget().spill_limit();
  // A user's allocator may have more than the device does, such as managed memory.
  if (size > traits.capacity + spill_limit && !space->source) fail(size, request.caller);

  before_miss();
  // The stream is noted as an owner before and after, since a trim in between may forget it.
  const Stream stream = request.caller.stream;
  order_.streams->note(stream);
  const OnExit note_again([&] { order_.streams->note(stream); });
  const bool capturing = order_.driver.is_capturing(stream);
  Attempt attempt{.need = {size, request.caller, Purpose::allocate, capturing},
                  .request = request,
                  .miss = {.space = std::move(space),
                           .area = area,
                           .size = size,
                           .caller = request.caller,
                           .capturing = capturing}};
  hooks_.await_turn(attempt.need);
  if (with_fallback(attempt.miss, [&] { return run(kRemedies, attempt); })) return attempt.receipt;
  ArenaLock lock = arena_.lock();
  const Spilling spilling{spill_.suits(lock, attempt.miss),
                          spill_.may_spill(lock, attempt.miss) ? spill_limit : 0};
  lock.unlock();
  fail(size, request.caller, spilling);
}

std::optional<Address> MissPath::try_allocate(Bytes size, Stream stream, bool may_spill) {
  static constexpr std::array kRemedies{&MissPath::take_free_block, &MissPath::move_or_grow,
                                        &MissPath::borrow_headroom, &MissPath::wait_on_stream,
                                        &MissPath::wait_on_host,    &MissPath::spill};
  ArenaLock lock = arena_.lock();
  Space& main = lock->spaces().main();
  if (!lock->is_paging() || !main.is_present()) return std::nullopt;
  Attempt attempt{.need = {size, {stream}},
                  .request = {size, {stream}},
                  .miss = {.space = main.shared_from_this(),
                           .area = &main.area(Backing::paged, size_class_of(size)),
                           .size = block_size(size),
                           .caller = {stream}}};
  lock.unlock();
  const std::span remedies = std::span(kRemedies).first(kRemedies.size() - (may_spill ? 0 : 1));
  return run(remedies, attempt) ? std::optional(attempt.receipt.block.start) : std::nullopt;
}

void MissPath::reserve(Bytes size, const Caller& caller) {
  static constexpr std::array kRemedies{&MissPath::serve_whole, &MissPath::wait_for_other_threads,
                                        &MissPath::ask_neighbours, &MissPath::release_inherited};
  Attempt attempt{.need = {size, caller, Purpose::reserve}};
  attempt.serve = [&] {
    if (try_reserve(size, caller)) return true;
    const ArenaLock lock = arena_.lock();
    attempt.need.size = surplus(lock->budget().floor() + size, lock->reservable_bytes());
    return false;
  };
  hooks_.await_turn(attempt.need);
  if (!run(kRemedies, attempt)) throw error_for(size, Purpose::reserve);
}

Bytes MissPath::resume(Tag tag, const Caller& caller) {
  static constexpr std::array kRemedies{&MissPath::serve_whole, &MissPath::wait_for_other_threads,
                                        &MissPath::ask_neighbours, &MissPath::run_hooks};
  collect_shared();
  Attempt attempt{.need = {0, caller, Purpose::resume}};
  attempt.serve = [&] {
    const auto [resumed, needed] = pause_.try_resume(tag, caller);
    attempt.need.size = needed;
    return resumed;
  };
  if (!run(kRemedies, attempt)) throw error_for(attempt.need.size, Purpose::resume);
  return attempt.need.size;
}

bool MissPath::run(std::span<const Step> remedies, Attempt& attempt) {
  for (std::size_t at = 0; at < remedies.size();) {
    if (at == 0) attempt.began = arena_.transit().now();
    const Outcome outcome = (this->*remedies[at])(attempt);
    if (outcome == Outcome::served) return true;
    if (outcome == Outcome::again && remedies[at] != &MissPath::wait_for_other_threads) {
      attempt.races = 0;
    }
    at = outcome == Outcome::again ? 0 : at + 1;
  }
  return false;
}

/// Memory that another thread has set aside is invisible to an attempt, so a failure counts only
/// once there was none.
MissPath::Outcome MissPath::wait_for_other_threads(Attempt& attempt) {
  const bool has_raced =
      attempt.races++ < kMostRaces && arena_.transit().wait_for_others_since(attempt.began);
  return has_raced ? Outcome::again : Outcome::next;
}

MissPath::Outcome MissPath::ask_neighbours(Attempt& attempt) {
  if (attempt.has_asked_neighbours) return Outcome::next;
  ++attempt.need.failures;
  const Help help = hooks_.ask_neighbours(attempt.need);
  attempt.has_asked_neighbours = help != Help::room;
  return help == Help::none ? Outcome::next : Outcome::again;
}

MissPath::Outcome MissPath::release_inherited(Attempt& /*attempt*/) {
  return hooks_.release_inherited() ? Outcome::again : Outcome::next;
}

/// Empties the stock allocator's cache, or else runs the next of the user's hooks, or the policy.
MissPath::Outcome MissPath::run_hooks(Attempt& attempt) {
  const Offloading* offloading = hooks_.offloading();
  if (attempt.has_run_hooks || (offloading != nullptr && offloading->is_replaying()))
    return Outcome::next;
  if (!hooks_.release_inherited()) {
    if (!attempt.next_hook && hooks_.recover) attempt.next_hook = hooks_.recover();
    attempt.has_run_hooks = !attempt.next_hook || !attempt.next_hook(inspector_.shortage(
                                                      attempt.need.size, attempt.need.purpose));
    if (attempt.has_run_hooks) return Outcome::next;
  }
  // That may have taken long, so the neighbours are worth asking again.
  attempt.has_asked_neighbours = false;
  attempt.need.failures = 0;
  return Outcome::again;
}

/// If host pages are in use, the hooks have run before and did not free enough. So they now come
/// last, and do not run for each request that goes on to spill.
MissPath::Outcome MissPath::run_hooks_unless_on_host(Attempt& attempt) {
  const bool is_on_host = arena_.lock()->ledger().on_host() > 0;
  return is_on_host ? Outcome::next : run_hooks(attempt);
}

MissPath::Outcome MissPath::offload(Attempt& attempt) {
  const Miss& miss = attempt.miss;
  if (const ArenaLock lock = arena_.lock(); !means(lock).any() || !makes_progress(lock, attempt)) {
    return Outcome::next;
  }
  if (shed(miss.size, ShedFor::request, miss.caller)) return Outcome::again;
  // A request that cannot spill, as in a region, has others make way, cold or not.
  if (order_.captures.any() || spill_.suits(arena_.lock(), miss)) return Outcome::next;
  const bool has_shed = inspector_.shortage(miss.size, Purpose::allocate).could_ever_fit() &&
                        shed(miss.size, ShedFor::budget, miss.caller);
  return has_shed ? Outcome::again : Outcome::next;
}

/// Whatever offloading says, it runs again and again only while the live bytes on the device fall.
bool MissPath::makes_progress(const ArenaLock& lock, Attempt& attempt) {
  const auto on_device =
      static_cast<std::int64_t>(lock->ledger().live() - lock->ledger().on_host());
  if (on_device < attempt.least_on_device) {
    attempt.least_on_device = on_device;
    attempt.fruitless_sheds = 0;
  }
  return attempt.fruitless_sheds++ < kMostFruitlessSheds;
}

MissPath::Outcome MissPath::spill(Attempt& attempt) {
  const bool offloads = settings_(arena_.lock()).offload.has_value();
  for (int races = 0;; ++races) {
    const Transit::Moment began = arena_.transit().now();
    std::optional<Receipt> receipt = spill_.serve(attempt.miss, attempt.request);
    // Host pages that are only kept for later may be what uses up the limit.
    if (!receipt && offloads && demotion_.release_spare_host_pages(attempt.miss.caller)) {
      receipt = spill_.serve(attempt.miss, attempt.request);
    }
    if (receipt) {
      pages_.activity.count(&Activity::bytes_spilled, demotion_.on_host(receipt->block.start));
      return attempt.served_with(*receipt);
    }
    if (races == kMostRaces || !arena_.transit().wait_for_others_since(began)) return Outcome::next;
  }
}

void MissPath::before_miss() {
  collect_shared();
  if (wants_preparing_) {
    hooks_.prepare();
    wants_preparing_ = false;
  }
  spill_.probe();
  const std::chrono::nanoseconds moving(pages_.activity.read().move_nanoseconds);
  ArenaLock lock = arena_.lock();
  const std::optional<std::string> complaint = lock->ledger().take_complaint();
  const std::optional<double> share = move_cost_(lock).check(MoveCost::Clock::now(), moving);
  const MoveCause cause = planner_(lock).move_cause();
  Offloading* const taping = means(lock).need_tape() ? hooks_.offloading() : nullptr;
  lock.unlock();
  if (taping != nullptr) taping->keep_tape();
  if (share) hooks_.warn(describe_move_cost(pages_.driver.traits().ordinal, *share, cause));
  if (complaint)
    hooks_.warn("An observer of torch_pool's allocations failed, and was ignored: " + *complaint);
}

void MissPath::collect_shared() const {
  if (exports_.any() && hooks_.collect_shared) hooks_.collect_shared();
}

Means MissPath::means(const ArenaLock& lock) {
  const Settings& settings = settings_(lock);
  if (!lock->is_paging()) return {};
  return {settings.offload && !spill_.lacks_host_pages(lock),
          settings.recompute.value_or(settings.offload.has_value())};
}

bool MissPath::shed(Bytes size, ShedFor reason, const Caller& caller) {
  Offloading* offloading = hooks_.offloading();
  ArenaLock lock = arena_.lock();
  const Bytes most = std::min(lock->budget().limit(), pages_.driver.traits().capacity);
  const bool may_run = means(lock).any();
  lock.unlock();
  return may_run && offloading != nullptr &&
         offloading->shed(reason == ShedFor::budget || size <= most ? size : 0, reason, caller);
}

bool MissPath::shed_to_limit(const Caller& caller) {
  ArenaLock lock = arena_.lock();
  const Bytes excess = surplus(lock->ledger().held(), lock->budget().limit());
  lock.unlock();
  return excess > 0 && shed(excess, ShedFor::budget, caller);
}

OutOfMemory MissPath::error_for(Bytes size, Purpose purpose, Spilling spilling) const {
  Shortage shortage = inspector_.shortage(size, purpose);
  shortage.spilling = spilling;
  shortage.has_waited = settings_(arena_.lock()).on_oom == OomPolicy::wait_and_retry;
  inspector_.add_details(shortage);
  if (hooks_.list_neighbours) shortage.neighbours = hooks_.list_neighbours();
  return OutOfMemory(shortage);
}

void MissPath::fail(Bytes size, const Caller& caller, Spilling spilling) {
  const OutOfMemory error = error_for(size, Purpose::allocate, spilling);
  if (hooks_.failed) hooks_.failed(error.shortage());
  pages_.activity.count(&Activity::failures);
  const ArenaLock lock = arena_.lock();
  lock->log(Action::out_of_memory, {Address{error.shortage().device_free}, size},
            lock->spaces().main().area(Backing::paged, size_class_of(size)), caller);
  throw OutOfMemory(error);
}

}  // namespace torch_pool
