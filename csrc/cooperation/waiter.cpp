#include "cooperation/waiter.h"

namespace torch_pool {
namespace {

using namespace std::chrono_literals;
using Kind = Verdict::Kind;

Duration as_duration(Seconds time) {
  return std::chrono::duration_cast<Duration>(std::min<Seconds>(time, std::chrono::years(1)));
}

}  // namespace

Waiter::Waiter(const Parts& parts, PastWaits& past, const WaitReason& reason, const Caller& caller,
               Seconds timeout)
    : parts_(parts), past_(past), reason_(reason), caller_(caller), timeout_(as_duration(timeout)) {
  view_.now = began_;
  view_.headroom = parts_.state.totals().headroom;
  parts_.state.get_in_line(reason);
}

bool Waiter::run() {
  for (int tried = 1; wait_for_room(); ++tried) {
    if (!view_.self.has(Flag::evicted) || !parts_.releaser.bring_back(caller_) ||
        parts_.state.to_bring_back() == 0 || tried == kCooperation.tries_to_bring_back) {
      return true;
    }
    parts_.state.get_in_line(reason_);
  }
  return false;
}

bool Waiter::wait_for_room() {
  for (;;) {
    look();
    Verdict verdict = decide(view_);
    if (verdict.kind == Kind::go) {
      if (parts_.releaser.admit(view_.self)) return true;
      verdict.kind = Kind::queue;
    }
    if (!waiting_) {
      begin_waiting();
      continue;
    }
    if (verdict.kind == Kind::blocked) time_blocked_ += last_round_;
    const bool has_no_hope = is_hopeless(verdict);
    const bool has_no_time = is_out_of_time(verdict);
    if (!view_.self.has(Flag::stepwise)) {
      if (should_go_stepwise(verdict) || has_no_hope || has_no_time) {
        parts_.state.go_stepwise();
        continue;
      }
    } else if ((has_no_hope || has_no_time) && all_have_posted()) {
      if (has_no_hope) past_.hopeless = view_.now;
      if (has_no_time && timeout_ > 0s) {
        past_.no_wait_until = view_.now + timeout_;
        past_.timed_out_claim = view_.self.claim;
      }
      return false;
    }
    act_on(verdict);
    pause();
  }
}

/// Whether the statuses are newer than this wait. That of a job which has stopped never will be.
bool Waiter::all_have_posted() const {
  return std::ranges::none_of(view_.others.present, [&](const JobStatus& job) {
    return takes_part(job, view_.now) && job.written < began_;
  });
}

/// The job's own status is posted before the others are read. So of two jobs that get in line at
/// once, at least one sees the other.
void Waiter::look() {
  view_.self = parts_.state.refresh();
  view_.others = parts_.state.folder()->read();
  const Bytes free = parts_.pool.driver().free_memory();
  const Instant now = parts_.runtime.now();
  last_round_ = now - std::exchange(view_.now, now);
  if (std::exchange(view_.free, free) != free) free_changed_ = now;
}

void Waiter::act_on(const Verdict& verdict) {
  post_verdict(verdict);
  const JobStatus& self = view_.self;
  const Bytes keep = demands_on(self, view_.others.present, view_.now).keep;
  if (keep < self.held && self.movable > 0 && !self.has(Flag::parked)) {
    parts_.releaser.evict_while_waiting(keep, caller_);
  } else if (verdict.kind == Kind::gather && verdict.ahead == 0 && self.has(Flag::evicted) &&
             view_.free >= self.claim / kCooperation.negligible_part) {
    // The bus carries both ways at once, so this job's memory comes in while another's goes out.
    const auto is_running = [&](const JobStatus& job) {
      return job.phase == Phase::running && takes_part(job, view_.now) && job.claim > job.held;
    };
    if (std::ranges::none_of(view_.others.present, is_running)) parts_.releaser.bring_back(caller_);
  }
}

void Waiter::post_verdict(const Verdict& verdict) {
  const bool is_overdue =
      timeout_ > 0s &&
      view_.now - began_ > std::min<Duration>(timeout_ / 2, kCooperation.longest_behind_priority);
  parts_.state.post_verdict(verdict,
                            {is_overdue, time_blocked_ >= kCooperation.time_before_stepwise});
  if (announced_ && announced_->ask == verdict.ask && announced_->victim == verdict.victim) return;
  announced_ = verdict;
  const std::shared_ptr<StatusFolder> folder = parts_.state.folder();
  for (const JobStatus& job : view_.others.present) {
    if (job.has(Flag::cooperates)) folder->wake(job.id);
  }
}

/// These may need the GIL, so a job that has room at once is spared them.
void Waiter::begin_waiting() {
  waiting_ = parts_.runtime.begin_waiting();
  parts_.state.set_team(parts_.runtime.team());
}

void Waiter::pause() {
  const bool is_near = announced_ && announced_->kind == Kind::gather;
  parts_.runtime.pause(is_near || view_.now - began_ < kCooperation.early ? kCooperation.poll_early
                                                                          : kCooperation.poll_late);
}

bool Waiter::is_hopeless(const Verdict& verdict) {
  const Instant now = view_.now;
  const bool is_too_large = lack() > most_obtainable(view_, timeout_);
  if (!is_too_large && verdict.kind != Kind::deadlock) {
    hopeful_ = now;
    return false;
  }
  if (!view_.self.has(Flag::stepwise)) return now - hopeful_ > kCooperation.standstill;
  const bool is_at_standstill = now - std::max(hopeful_, free_changed_) > kCooperation.standstill ||
                                now - past_.hopeless < kCooperation.standstill;
  return now - hopeful_ >= kCooperation.long_enough || (is_too_large && is_at_standstill);
}

bool Waiter::is_out_of_time(const Verdict& verdict) {
  const Instant now = view_.now;
  // A `turn()` scope may last as long as it likes, if it keeps working.
  const auto works_in_scope = [&](const JobStatus& job) {
    return job.has(Flag::in_turn_scope) && job.phase == Phase::running && takes_part(job, now) &&
           !job.is_teammate_of(view_.self);
  };
  const bool has_failed_before = view_.self.has(Flag::stepwise) && now < past_.no_wait_until &&
                                 view_.self.claim >= past_.timed_out_claim / 8 * 7;
  const Duration timeout = has_failed_before ? 0s : timeout_;
  if (timeout > 0s && (verdict.ahead < fewest_ahead_ ||
                       std::ranges::any_of(view_.others.present, works_in_scope))) {
    progress_ = now;
  }
  fewest_ahead_ = std::min(fewest_ahead_, verdict.ahead);
  const bool is_near = verdict.kind == Kind::gather || verdict.kind == Kind::queue;
  return now - progress_ >=
         (is_near ? std::max<Duration>(timeout, kCooperation.time_to_release) : timeout);
}

/// Going on with less than its peak may leave a job stuck halfway up, so it is put off for as long
/// as a neighbour looks likely to come down soon.
bool Waiter::should_go_stepwise(const Verdict& verdict) const {
  if (verdict.kind != Kind::blocked) return false;

  const auto may_come_down = [&](const JobStatus& job) {
    return takes_part(job, view_.now) && job.phase != Phase::waiting &&
           view_.now - job.active < kCooperation.time_before_stepwise;
  };
  return verdict.may_go_stepwise && (time_blocked_ >= kCooperation.time_before_stepwise ||
                                     std::ranges::none_of(view_.others.present, may_come_down));
}

void Waiter::make_last_call(bool any_helps) {
  const Instant called = parts_.runtime.now();
  for (; view_.free < lack() && view_.now - called < kCooperation.time_to_release; look()) {
    Bytes to_come = 0;
    for (const JobStatus& job : view_.others.present) {
      if (!takes_part(job, view_.now) || job.released >= called) continue;
      to_come += job.has(Flag::releasing) ? job.held + lack() : job.releasable;
    }
    if (to_come == 0 || (!any_helps && view_.free + to_come < lack())) return;
    post_verdict({Kind::gather, Ask::last_call});
    pause();
  }
}

}  // namespace torch_pool
