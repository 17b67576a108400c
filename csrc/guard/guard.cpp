#include "guard/guard.h"

#include "base/on_exit.h"
#include "offload/offloader.h"

namespace torch_pool {
namespace {

/// How often the background thread looks, while it has work of each kind.
struct Intervals {
  /// Borrowed headroom goes back as soon as a fence has passed, since a library may need it now.
  Seconds repay{0.001};
  /// Noticing that a job has gone quiet, or that a spike is over, is not urgent.
  Seconds quiet{0.25}, spill{0.05};
  /// The pool reports its own changes of pressure at once. This is for those that neighbours cause.
  Seconds pressure{0.1};
};
constexpr Intervals kInterval;
/// Each try waits for the device, and then for a second.
constexpr int kMostTriesToSwap = 30;

}  // namespace

Guard::Guard(std::shared_ptr<Driver> driver, const Settings& settings, Surroundings surroundings)
    : surroundings_(std::move(surroundings)),
      pool_(std::move(driver), settings, hooks()),
      offloader_(std::make_unique<Offloader>(pool_, surroundings_.runtime)) {
  pool_.prepare_on_next_miss();
}

Guard::~Guard() = default;

Hooks Guard::hooks() {
  return {
      .warn = surroundings_.runtime.warn,
      .collect_shared = surroundings_.collect_shared,
      .release_inherited = surroundings_.release_inherited,
      .prepare = [this] { configurator_.prepare(); },
      .await_turn = [this](const Need& need) { cooperation_.await_turn(need); },
      .ask_neighbours = [this](const Need& need) { return cooperation_.ask_neighbours(need); },
      .list_neighbours = [this] { return cooperation_.list_neighbours(); },
      .recover =
          [this] {
            // Memory that only a queued copy keeps is as good as free.
            return [this, others = recovery_.begin(pool_)](const Shortage& shortage) {
              return in_flight_.finish() || others(shortage);
            };
          },
      .failed =
          [this](const Shortage& shortage) {
            const std::scoped_lock lock(mutex_);
            last_oom_ = shortage;
          },
      .while_untouched = std::bind_front(&Guard::while_untouched, this),
      .offloading = [this] { return offloader_.get(); },
      .wants_tidying = [this] { ticker_.wake(); },
  };
}

void Guard::while_untouched(const std::function<void()>& swap) {
  using enum Offloader::Urgency;
  const auto swap_and_watch = [&] {
    swap();
    watch_.set(UseWatch::Reason::paused, pool_.has_unreadable());
  };
  if (offloader_->while_untouched(swap_and_watch, high)) return;
  // A backward pass goes from one operator to the next without sleeping, until the gate stops it.
  const OnExit lower([&] { watch_.set(UseWatch::Reason::swap, false); });
  for (int tried = 0; tried < kMostTriesToSwap; ++tried) {
    watch_.set(UseWatch::Reason::swap, true);
    if (offloader_->while_untouched(swap_and_watch, tried == 0 ? high : highest)) return;
  }
  throw PauseError("memory cannot move, because another thread stays inside one operator");
}

void Guard::configure(const Configurator::Change& change, Stream stream,
                      Configurator::Scope scope) {
  configurator_.configure(change, stream, scope);
  offloader_->follow_settings({stream});
  if (changes_.is_open()) follow_pressure();
  cooperation_.follow_settings();
}

std::optional<Shortage> Guard::last_oom() {
  const std::scoped_lock lock(mutex_);
  return last_oom_;
}

Pressure Guard::pressure() {
  const Account account = pool_.account();
  return PressureScale(account).level(account.used());
}

void Guard::start_listening() {
  changes_.open(pressure());
  follow_pressure();
  ticker_.wake();
}

void Guard::stop_listening() {
  changes_.close();
  pool_.observation().watch({});
}

void Guard::follow_pressure() {
  pool_.observation().watch([this, scale = PressureScale(pool_.account())](Bytes used) {
    const Pressure level = scale.level(used);
    changes_.note(level);
    return scale.band(level);
  });
}

void Guard::start_watchdog(Bytes threshold, Seconds interval) {
  const bool paused = pool_.driver().free_memory() < threshold;
  {
    const std::scoped_lock lock(mutex_);
    watchdog_ = {threshold, interval, paused};
  }
  ticker_.wake();
}

void Guard::stop_watchdog() {
  const std::scoped_lock lock(mutex_);
  watchdog_.reset();
}

bool Guard::is_paused() {
  const std::scoped_lock lock(mutex_);
  return watchdog_ && watchdog_->paused;
}

bool Guard::wait_if_paused(Seconds timeout) {
  Deadline deadline(surroundings_.runtime, timeout);
  while (is_paused()) {
    if (!deadline.wait()) return false;
  }
  return true;
}

void Guard::shut_down() {
  ticker_.stop();
  cooperation_.shut_down();
  stop_watchdog();
  stop_listening();
  pool_.observation().exchange_journal(nullptr);
}

std::optional<Seconds> Guard::tick() {
  std::optional<Seconds> delay = check_watchdog();
  const auto within = [&](Seconds time) { delay = std::min(delay.value_or(time), time); };
  if (pool_.watch_kept_headroom()) within(kInterval.quiet);
  if (pool_.repay_headroom()) within(kInterval.repay);
  if (pool_.tidy_spill()) within(kInterval.spill);
  if (changes_.is_open()) {
    follow_pressure();
    within(kInterval.pressure);
  }
  return delay;
}

/// Returns the time until the next look, if there is a watchdog.
std::optional<Seconds> Guard::check_watchdog() {
  std::unique_lock lock(mutex_);
  if (!watchdog_) return std::nullopt;
  lock.unlock();
  Bytes free = kUnlimited;  // A device that has failed must not hold a job for ever.
  pool_.driver().attempt([&] { free = pool_.driver().free_memory(); });
  lock.lock();
  if (!watchdog_) return std::nullopt;
  watchdog_->paused = free < watchdog_->threshold;
  return watchdog_->interval;
}

}  // namespace torch_pool
