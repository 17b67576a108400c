#include "guard/turn_wait.h"

namespace torch_pool {
namespace {

using namespace std::chrono_literals;
using Kind = Verdict::Kind;

/// Even a job with no patience waits this long for memory that is on its way.
constexpr Duration kTimeToLend = 2s;
/// A job whose peak does not fit waits this long before it goes on with less.
constexpr Duration kTimeBeforeModesty = 3s;
constexpr Duration kLongestBehindPriority = 30s;
/// The cards and the device are not read at one instant. So they are believed to leave no hope only
/// once the free memory has stood still for a while, or they have said so for long.
constexpr Duration kStandstill = 50ms;
constexpr Duration kLongEnough = 1s;

Duration as_duration(Seconds time) {
  return std::chrono::duration_cast<Duration>(std::min<Seconds>(time, std::chrono::years(1)));
}

}  // namespace

TurnWait::TurnWait(const Parts& parts, Lessons& lessons, const Wish& wish, const Caller& caller,
                   Seconds patience)
    : parts_(parts),
      lessons_(lessons),
      wish_(wish),
      caller_(caller),
      patience_(as_duration(patience)) {
  scene_.now = began_;
  scene_.headroom = parts_.standing.books().headroom;
  parts_.standing.get_in_line(wish);
}

bool TurnWait::run() {
  // Another program may take the room while this job's memory is on its way back.
  constexpr int kTries = 3;
  for (int tried = 1; wait_for_room(); ++tried) {
    if (!scene_.self.has(Flag::evicted) || !parts_.lender.bring_back(caller_) ||
        parts_.standing.to_bring_back() == 0 || tried == kTries) {
      return true;
    }
    parts_.standing.get_in_line(wish_);
  }
  return false;
}

bool TurnWait::wait_for_room() {
  for (;;) {
    look();
    Verdict verdict = decide(scene_);
    if (verdict.kind == Kind::go) {
      if (parts_.lender.admit(scene_.self)) return true;
      verdict.kind = Kind::queue;
    }
    if (!waiting_) {
      begin_waiting();
      continue;
    }
    if (verdict.kind == Kind::blocked) time_blocked_ += last_round_;
    const bool has_no_hope = is_hopeless(verdict);
    const bool has_no_time = is_out_of_time(verdict);
    if (!scene_.self.has(Flag::modest)) {
      if (should_be_modest(verdict) || has_no_hope || has_no_time) {
        parts_.standing.be_modest();
        continue;
      }
    } else if ((has_no_hope || has_no_time) && all_have_heard()) {
      if (has_no_hope) lessons_.hopeless = scene_.now;
      if (has_no_time && patience_ > 0s) {
        lessons_.impatient_until = scene_.now + patience_;
        lessons_.timed_out_claim = scene_.self.claim;
      }
      return false;
    }
    act_on(verdict);
    pause();
  }
}

/// Whether the cards are newer than this wait. That of a job which has stopped never will be.
bool TurnWait::all_have_heard() const {
  return std::ranges::none_of(scene_.others.present, [&](const Card& job) {
    return takes_part(job, scene_.now) && job.written < began_;
  });
}

/// The job's own card is posted before the others are read. So of two jobs that get in line at
/// once, at least one sees the other.
void TurnWait::look() {
  scene_.self = parts_.standing.look();
  scene_.others = parts_.standing.board()->read();
  const Bytes free = parts_.pool.driver().free_memory();
  const Instant now = Instant::clock::now();
  last_round_ = now - std::exchange(scene_.now, now);
  if (std::exchange(scene_.free, free) != free) free_changed_ = now;
}

void TurnWait::act_on(const Verdict& verdict) {
  plead(verdict);
  const Card& self = scene_.self;
  const Bytes keep = demands_on(self, scene_.others.present, scene_.now).keep;
  if (keep < self.held && self.movable > 0 && !self.has(Flag::parked)) {
    parts_.lender.evict_while_waiting(keep, caller_);
  } else if (verdict.kind == Kind::gather && verdict.ahead == 0 && self.has(Flag::evicted) &&
             scene_.free >= self.claim / 32) {
    // The bus carries both ways at once, so this job's memory comes in while another's goes out.
    const auto is_running = [&](const Card& job) {
      return job.phase == Phase::running && takes_part(job, scene_.now) && job.claim > job.held;
    };
    if (std::ranges::none_of(scene_.others.present, is_running)) parts_.lender.bring_back(caller_);
  }
}

void TurnWait::plead(const Verdict& verdict) {
  const bool is_overdue =
      patience_ > 0s && scene_.now - began_ > std::min(patience_ / 2, kLongestBehindPriority);
  parts_.standing.plead(verdict, {is_overdue, time_blocked_ >= kTimeBeforeModesty});
  if (announced_ && announced_->plea == verdict.plea && announced_->victim == verdict.victim)
    return;
  announced_ = verdict;
  const std::shared_ptr<Board> board = parts_.standing.board();
  for (const Card& job : scene_.others.present) {
    if (job.has(Flag::cooperates)) board->ring(job.id);
  }
}

/// These may need the GIL, so a job that has room at once is spared them.
void TurnWait::begin_waiting() {
  waiting_ = parts_.host.begin_waiting();
  parts_.standing.set_team(parts_.host.team());
}

void TurnWait::pause() {
  const bool is_near = announced_ && announced_->kind == Kind::gather;
  parts_.host.pause(is_near || scene_.now - began_ < 100ms ? 1ms : 5ms);
}

bool TurnWait::is_hopeless(const Verdict& verdict) {
  const Instant now = scene_.now;
  const bool is_too_large = lack() > within_hope(scene_, patience_);
  if (!is_too_large && verdict.kind != Kind::deadlock) {
    hopeful_ = now;
    return false;
  }
  if (!scene_.self.has(Flag::modest)) return now - hopeful_ > kStandstill;
  const bool has_settled = now - std::max(hopeful_, free_changed_) > kStandstill ||
                           now - lessons_.hopeless < kStandstill;
  return now - hopeful_ >= kLongEnough || (is_too_large && has_settled);
}

bool TurnWait::is_out_of_time(const Verdict& verdict) {
  const Instant now = scene_.now;
  // A `turn()` block may last as long as it likes, if it keeps working.
  const auto works_in_block = [&](const Card& job) {
    return job.has(Flag::in_turn_block) && job.phase == Phase::running && takes_part(job, now) &&
           !job.is_teammate_of(scene_.self);
  };
  const bool has_failed_before = scene_.self.has(Flag::modest) && now < lessons_.impatient_until &&
                                 scene_.self.claim >= lessons_.timed_out_claim / 8 * 7;
  const Duration patience = has_failed_before ? 0s : patience_;
  if (patience > 0s && (verdict.ahead < fewest_ahead_ ||
                        std::ranges::any_of(scene_.others.present, works_in_block))) {
    progress_ = now;
  }
  fewest_ahead_ = std::min(fewest_ahead_, verdict.ahead);
  const bool is_near = verdict.kind == Kind::gather || verdict.kind == Kind::queue;
  return now - progress_ >= (is_near ? std::max(patience, kTimeToLend) : patience);
}

/// Going on with less than its peak may leave a job stuck halfway up, so it is put off for as long
/// as a neighbour looks likely to come down soon.
bool TurnWait::should_be_modest(const Verdict& verdict) const {
  if (verdict.kind != Kind::blocked) return false;

  const auto may_come_down = [&](const Card& job) {
    return takes_part(job, scene_.now) && job.phase != Phase::waiting &&
           scene_.now - job.active < kTimeBeforeModesty;
  };
  return verdict.may_go_modestly && (time_blocked_ >= kTimeBeforeModesty ||
                                     std::ranges::none_of(scene_.others.present, may_come_down));
}

void TurnWait::make_last_call(bool any_helps) {
  const Instant called = Instant::clock::now();
  for (; scene_.free < lack() && scene_.now - called < kTimeToLend; look()) {
    Bytes to_come = 0;
    for (const Card& job : scene_.others.present) {
      if (!takes_part(job, scene_.now) || job.lent >= called) continue;
      to_come += job.has(Flag::giving) ? job.held + lack() : job.lendable;
    }
    if (to_come == 0 || (!any_helps && scene_.free + to_come < lack())) return;
    plead({Kind::gather, Plea::last_call});
    pause();
  }
}

}  // namespace torch_pool
