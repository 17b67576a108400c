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

Waiter::~Waiter() {
  parts_.state.leave_line();
  if (std::ranges::count(view_.others.present, Phase::waiting, &JobStatus::phase) == 0) return;
  const std::shared_ptr<StatusFolder> folder = parts_.state.folder();
  folder->wake(folder->id());  // From now on, they wait for this job's status to change.
  for (const JobStatus& job : view_.others.present) {
    if (posted_ && job.phase == Phase::waiting) folder->wake(job.id);
  }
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
  wakeups_ = parts_.wakeups;
  view_.self = parts_.state.refresh();
  view_.others = parts_.state.folder()->read();
  const Bytes free = parts_.pool.driver().free_memory();
  const Instant now = parts_.runtime.now();
  last_round_ = now - std::exchange(view_.now, now);
  if (std::exchange(view_.free, free) != free) free_changed_ = now;
}

void Waiter::act_on(Verdict verdict) {
  // The driver takes a moment to report released pages as free.
  if (posted_ && posted_->victim == verdict.victim &&
      view_.now - free_changed_ < kCooperation.standstill) {
    verdict.victim_keeps = std::max(verdict.victim_keeps, posted_->victim_keeps);
  }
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
  const bool is_stalled = view_.now - began_ >= kCooperation.time_before_stepwise;
  parts_.state.post_verdict(verdict, {is_overdue, is_stalled});
  const std::optional<Verdict> before = std::exchange(posted_, verdict);
  if (before && before->ask == verdict.ask && before->victim == verdict.victim) return;
  const std::shared_ptr<StatusFolder> folder = parts_.state.folder();
  for (const JobStatus& job : view_.others.present) {
    const bool is_concerned =
        !before || job.phase != Phase::waiting || job.releasable > 0 || job.id == verdict.victim;
    if (job.has(Flag::cooperates) && is_concerned) folder->wake(job.id);
  }
}

/// These may need the GIL, so a job that has room at once is spared them.
void Waiter::begin_waiting() {
  waiting_ = parts_.runtime.begin_waiting();
  parts_.state.set_team(parts_.runtime.team());
}

void Waiter::pause() {
  const auto others = std::ranges::count(view_.others.present, Phase::waiting, &JobStatus::phase);
  const bool is_near = posted_ && posted_->kind == Kind::gather;
  if (is_near || (view_.now - began_ < kCooperation.early && (is_next() || others <= 1))) {
    return parts_.runtime.pause(kCooperation.poll_early);
  }
  const auto factor = is_next() ? std::max<std::ptrdiff_t>(1, others / kCooperation.line_factor)
                                : others * kCooperation.line_factor;
  Duration left = std::min(kCooperation.post_interval, kCooperation.poll_late * factor);
  do {
    const Duration nap = std::min<Duration>(left, kCooperation.longest_nap);
    parts_.runtime.pause(nap);
    left -= nap;
  } while (left > 0s && wakeups_ == parts_.wakeups);
}

bool Waiter::is_next() const {
  return !posted_ || posted_->kind == Kind::await || posted_->ahead == 0 ||
         demands_on(view_.self, view_.others.present, view_.now).keep != kUnlimited;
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
  if (reason_.can_do_without && time_blocked_ >= kCooperation.time_before_stepwise) return true;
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
