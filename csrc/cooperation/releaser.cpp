#include "cooperation/releaser.h"

#include "base/on_exit.h"

namespace torch_pool {
namespace {

/// A job must not fail for a neighbour's sake. What did not go stays where it was.
bool try_to(const std::function<void()>& release) {
  try {
    release();
    return true;
  } catch (const Error&) {
    return false;
  }
}

bool must_move(const JobStatus& self, const Demands& demands) {
  return self.has(Flag::parked) && self.movable > 0 && demands.keep < self.held;
}

}  // namespace

void Releaser::respond(const JobStatus& self, const Demands& demands) {
  if (must_move(self, demands) || (demands.idle && self.releasable > 0)) ticker_.wake();
  // Watching costs a little for each operator.
  if (!self.has(Flag::evicted) && self.written - last_asked_.load() > kCooperation.longest_stay) {
    watch_.set(UseWatch::Reason::neighbours, false);
  }
}

void Releaser::stop() {
  runtime_.let_others_run([&] { ticker_.stop(); });
}

void Releaser::trim() {
  wants_trim_ = true;
  ticker_.wake();
}

/// It reads the statuses itself, because what was asked a moment ago may have been given by now.
void Releaser::release_as_asked() {
  const std::scoped_lock lock(moving_);
  const bool trims = wants_trim_.exchange(false);
  const JobStatus self = state_.refresh();
  const Demands demands = demands_on(self, state_.folder()->read().present, self.written);
  const bool releases = demands.idle && self.releasable > 0;
  const bool moves = must_move(self, demands);
  if (!self.has(Flag::cooperates) || !(trims || releases || moves)) return;
  state_.begin_releasing();
  const OnExit end([&] { state_.end_releasing(); });
  // A capture cannot wait for the device, and so may need every idle page that the job has.
  Bytes released = 0;
  try_to([&] { released = pool_.is_capturing() ? 0 : pool_.release_idle(); });
  state_.note_released(self.written);
  if (trims) state_.note_trimmed(self.written, released);
  if (moves) evict_if_parked(demands.keep);
}

void Releaser::evict_if_parked(Bytes keep) {
  const bool was_watching = watch_.has(UseWatch::Reason::neighbours);
  if (!prepare_to_evict(keep)) return state_.refuse_eviction();
  // A job may work without allocating. That shows in its operators, or in a wait for its kernels.
  if (!was_watching) std::this_thread::sleep_for(kCooperation.quiet_parks);
  const Instant asked = runtime_.now();
  try_to([&] { std::ignore = pool_.synchronize(); });
  if (runtime_.now() - asked > kCooperation.quiet_parks) state_.note_device_busy();
  const auto evict_unless_back = [&] {
    if (state_.is_parked()) evict(keep, {});
  };
  if (state_.is_parked() && !hold_(evict_unless_back)) state_.refuse_eviction();
}

bool Releaser::prepare_to_evict(Bytes keep) {
  last_asked_ = runtime_.now();
  // The gate changes the dispatcher's tables, which is safest while nobody reads them or forks.
  const auto watch = [&] { watch_.set(UseWatch::Reason::neighbours, true); };
  if (!watch_.has(UseWatch::Reason::neighbours) && !runtime_.while_others_sleep(watch, false)) {
    return false;
  }
  const Bytes wanted = surplus(state_.totals().held, keep);
  state_.begin_releasing(wanted);
  try_to([&] { pool_.demotion().make_host_pages(wanted, coldest_first()); });
  state_.begin_releasing();
  last_asked_ = runtime_.now();
  return true;
}

void Releaser::evict(Bytes keep, const Caller& caller) {
  const Bytes wanted = surplus(state_.refresh().held, keep);
  if (wanted == 0) return;
  state_.begin_releasing(wanted);
  watch_.set(UseWatch::Reason::neighbours, true);  // It may have lapsed during a long wait.
  const Bytes before = state_.totals().demoted;
  try_to([&] { pool_.demotion().demote_any(wanted, false, caller, coldest_first()); });
  state_.note_evicted(surplus(state_.totals().demoted, before), wanted);
}

Demotion::Sort Releaser::coldest_first() const {
  return std::bind_front(&UseWatch::sort_coldest_first, &watch_);
}

void Releaser::evict_while_waiting(Bytes keep, const Caller& caller) {
  const std::unique_lock lock(moving_, std::try_to_lock);
  if (!lock) return;  // The idle memory is going first.
  state_.begin_releasing();
  const OnExit end([&] { state_.end_releasing(); });
  if (!prepare_to_evict(keep) || !hold_([&] { evict(keep, caller); })) state_.refuse_eviction();
}

bool Releaser::bring_back(const Caller& caller) {
  const std::scoped_lock lock(moving_);
  last_asked_ = runtime_.now();
  const auto promote = [&] { try_to([&] { pool_.demotion().promote_all(caller, true); }); };
  return state_.to_bring_back() == 0 || hold_(promote);
}

bool Releaser::admit(const JobStatus& self) {
  std::unique_lock lock(moving_, std::defer_lock);
  return (!self.has(Flag::parked) || lock.try_lock()) && state_.admit(self.waited_for);
}

void Releaser::enter_scope() {
  if (state_.enter_scope_unless_parked()) return;
  const std::scoped_lock lock(moving_);
  state_.enter_scope();
}

}  // namespace torch_pool
