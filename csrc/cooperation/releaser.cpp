#include "cooperation/releaser.h"

#include "base/on_exit.h"
#include "uses/turnstile.h"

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
  if (moves && state_.is_parked()) evict(demands.keep, {});
}

void Releaser::evict(Bytes keep, const Caller& caller) {
  const Bytes wanted = surplus(state_.refresh().held, keep);
  if (wanted == 0) return;
  const Bytes before = state_.totals().demoted;
  try_to([&] { pool_.demote_any(wanted, caller); });
  state_.note_evicted(surplus(state_.totals().demoted, before), wanted);
}

void Releaser::evict_while_waiting(Bytes keep, const Caller& caller) {
  const std::unique_lock lock(moving_, std::try_to_lock);
  if (!lock) return;  // The idle memory is going first.
  state_.begin_releasing();
  const OnExit end([&] { state_.end_releasing(); });
  if (!while_untouched([&] { evict(keep, caller); })) state_.refuse_eviction();
}

bool Releaser::bring_back(const Caller& caller) {
  const std::scoped_lock lock(moving_);
  return state_.to_bring_back() == 0 ||
         while_untouched([&] { pool_.driver().attempt([&] { pool_.promote_all(caller); }); });
}

bool Releaser::while_untouched(const std::function<void()>& step) {
  if (state_.is_parked()) {
    step();
    return true;
  }
  bool has_run = false;
  runtime_.let_others_run([&] {
    // Queued work may need the other threads, so it is waited for before they are held up.
    bool is_idle = false;
    pool_.driver().attempt([&] { is_idle = pool_.synchronize(); });
    has_run = is_idle && turnstile::alone([&] { return runtime_.while_others_sleep(step); });
  });
  return has_run;
}

bool Releaser::admit(const JobStatus& self) {
  std::unique_lock lock(moving_, std::defer_lock);
  return (!self.has(Flag::parked) || lock.try_lock()) && state_.admit(self.waited_for);
}

void Releaser::enter_scope() {
  if (state_.enter_scope_unless_between_scopes()) return;
  const std::scoped_lock lock(moving_);
  state_.enter_scope();
}

}  // namespace torch_pool
