#include "guard/lender.h"

#include "base/on_exit.h"

namespace torch_pool {
namespace {

/// A job must not fail for a neighbour's sake. What did not go stays where it was.
bool try_to(const std::function<void()>& give) {
  try {
    give();
    return true;
  } catch (const Error&) {
    return false;
  }
}

bool must_move(const Card& self, const Demands& demands) {
  return self.has(Flag::parked) && self.movable > 0 && demands.keep < self.held;
}

}  // namespace

void Lender::hear(const Card& self, const Demands& demands) {
  if (must_move(self, demands) || (demands.idle && self.lendable > 0)) ticker_.wake();
}

void Lender::trim() {
  wants_trim_ = true;
  ticker_.wake();
}

/// It reads the cards itself, because what was asked a moment ago may have been given by now.
void Lender::give() {
  const std::scoped_lock lock(moving_);
  const bool trims = wants_trim_.exchange(false);
  const Card self = standing_.look();
  const Demands demands = demands_on(self, standing_.board()->read().present, self.written);
  const bool lends = demands.idle && self.lendable > 0;
  const bool moves = must_move(self, demands);
  if (!self.has(Flag::cooperates) || !(trims || lends || moves)) return;
  standing_.begin_giving();
  const OnExit end([&] { standing_.end_giving(); });
  // A capture cannot wait for the device, and so may need every idle page that the job has.
  Bytes released = 0;
  try_to([&] { released = pool_.is_capturing() ? 0 : pool_.release_idle(); });
  standing_.note_lent(self.written);
  if (trims) standing_.note_trimmed(self.written, released);
  if (moves && standing_.is_parked()) evict(demands.keep, {});
}

void Lender::evict(Bytes keep, const Caller& caller) {
  const Bytes wanted = surplus(standing_.look().held, keep);
  if (wanted == 0) return;
  const Bytes before = standing_.books().demoted;
  try_to([&] { pool_.demote_any(wanted, caller); });
  standing_.note_evicted(surplus(standing_.books().demoted, before), wanted);
}

void Lender::evict_while_waiting(Bytes keep, const Caller& caller) {
  const std::unique_lock lock(moving_, std::try_to_lock);
  if (!lock) return;  // The idle memory is going first.
  standing_.begin_giving();
  const OnExit end([&] { standing_.end_giving(); });
  if (!while_untouched([&] { evict(keep, caller); })) standing_.stay_put();
}

bool Lender::bring_back(const Caller& caller) {
  const std::scoped_lock lock(moving_);
  return standing_.to_bring_back() == 0 ||
         while_untouched([&] { pool_.driver().attempt([&] { pool_.promote_all(caller); }); });
}

bool Lender::while_untouched(const std::function<void()>& step) {
  if (standing_.is_parked()) {
    step();
    return true;
  }
  // Queued work may need the other threads, so it is waited for before they are held up.
  bool is_idle = false;
  pool_.driver().attempt([&] { is_idle = pool_.synchronize(); });
  // A thread that mostly waits, such as a data loader's, may be busy for a moment.
  constexpr Seconds kMoment{0.2};
  for (Patience patience(host_, kMoment); is_idle;) {
    if (host_.hold_other_threads(step)) return true;
    if (!patience.wait()) break;
  }
  return false;
}

bool Lender::admit(const Card& self) {
  std::unique_lock lock(moving_, std::defer_lock);
  return (!self.has(Flag::parked) || lock.try_lock()) && standing_.admit(self.waited_for);
}

void Lender::enter_block() {
  if (standing_.enter_block_unless_between_blocks()) return;
  const std::scoped_lock lock(moving_);
  standing_.enter_block();
}

}  // namespace torch_pool
