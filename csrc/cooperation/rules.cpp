#include "cooperation/rules.h"

#include <ranges>
#include <tuple>

namespace torch_pool {
namespace {

using Kind = Verdict::Kind;

Bytes lack_of(const JobStatus& job) { return surplus(job.claim, job.held); }

bool is_negligible(Bytes size, Bytes beside) {
  return size <= beside / kCooperation.negligible_part;
}

/// A teammate runs on while it releases memory, so it soon has idle memory again. It is asked only
/// once.
Bytes releasable_for(const JobStatus& job, const JobStatus& other) {
  return other.is_teammate_of(job) && other.released > job.since ? 0 : other.releasable;
}

/// Whether `other` is parked, and not about to go before `job`. A teammate that is merely quiet is
/// probably waiting for `job`.
bool gives_way(const JobStatus& other, const JobStatus& job) {
  return other.has(Flag::parked) && (other.uses_scopes != 0 || !other.is_teammate_of(job)) &&
         (other.phase == Phase::resting || goes_before(job, other));
}

/// Whether `other` waits behind `job` in the middle of its work.
bool waits_behind(const JobStatus& other, const JobStatus& job) {
  return other.phase == Phase::waiting && !other.has(Flag::parked) && !other.is_teammate_of(job) &&
         goes_before(job, other);
}

/// What the other jobs mean for one that waits.
struct Prospects {
  Bytes spare = 0;        ///< Free, and promised to nobody.
  Bytes idle = 0;         ///< To be had for the asking.
  Bytes parked = 0;       ///< Live, in jobs that do nothing.
  Bytes behind = 0;       ///< Live, in jobs that are later in line.
  Bytes after_turns = 0;  ///< What would be spare if the running jobs ended their turns.
  bool any_runs = false;
  bool any_can_yield = false;
  bool any_releases = false;
  bool any_has_yet_to_release = false;
};

/// The jobs that take part, in the order in which they would be served.
class Line {
 public:
  explicit Line(const View& view) : view_(view), jobs_{&view.self} {
    for (const JobStatus& job : view.others.present) {
      if (takes_part(job, view.now)) jobs_.push_back(&job);
    }
    std::ranges::sort(jobs_,
                      [](const JobStatus* a, const JobStatus* b) { return goes_before(*a, *b); });
    for (const JobStatus* job : jobs_) {
      if (job->phase == Phase::waiting && (job == &view.self || !job->is_teammate_of(view.self)))
        waiting_.push_back(job);
    }
  }

  [[nodiscard]] Verdict verdict() const {
    Verdict verdict = serve_in_order();
    verdict.ahead =
        static_cast<std::size_t>(std::ranges::find(waiting_, &view_.self) - waiting_.begin());
    return verdict;
  }

 private:
  /// A job that is blocked lets those behind it pass. Any other lets only very small ones pass.
  [[nodiscard]] Verdict serve_in_order() const {
    Bytes promised = 0;
    bool is_first_blocked = true;
    for (const JobStatus* job : waiting_) {
      Verdict verdict = judge(*job, promised);
      if (job == &view_.self) {
        if (verdict.kind != Kind::blocked) return verdict;
        if (promised > 0) return {};
        verdict = break_deadlock();
        verdict.may_go_stepwise |= is_first_blocked && !follows_stepwise_runner();
        return verdict;
      }
      if (verdict.kind == Kind::gather || verdict.kind == Kind::await) {
        const bool slips_past = is_negligible(view_.self.claim, std::max(job->claim, view_.free)) &&
                                judge(view_.self, promised).kind == Kind::go;
        return {slips_past ? Kind::go : Kind::queue};
      }
      if (verdict.kind == Kind::go) promised += lack_of(*job) + job->guess;
      if (verdict.kind == Kind::blocked) is_first_blocked = false;
    }
    return {};
  }

  [[nodiscard]] Prospects prospects_of(const JobStatus& job, Bytes promised) const {
    Prospects found;
    Bytes held_by_runners = 0;
    Bytes kept_by_runners = promised;
    for (const JobStatus* other : jobs_) {
      if (other == &job) continue;
      found.any_releases |= other->has(Flag::releasing);
      if (other->phase != Phase::running || other->is_teammate_of(job)) {
        found.idle += releasable_for(job, *other);
        found.any_has_yet_to_release |= other->releasable > 0 && other->released < job.since;
        found.parked += gives_way(*other, job) ? other->movable : 0;
        found.behind += waits_behind(*other, job) ? other->movable : 0;
        continue;
      }
      const Bytes wants = std::max(other->held, other->claim);
      // A mere guess is no reason to hold up a job that is very small.
      const bool respects_guess = goes_before(*other, job) && !is_negligible(job.claim, view_.free);
      const Bytes with_guess = wants + (respects_guess ? other->guess : 0);
      promised += with_guess - other->held;
      held_by_runners += other->held;
      kept_by_runners += other->keeps < wants ? other->keeps : with_guess;
      found.any_runs = true;
      found.any_can_yield |= other->keeps < wants;
    }
    // Memory that is handed over goes first to those who were promised more than is free.
    const Bytes deficit = surplus(promised, view_.free);
    found.spare = surplus(view_.free, promised);
    // A running job may soon make room, which would spare a copy.
    if (found.any_runs && !job.has(Flag::stalled)) found.behind = 0;
    found.after_turns = surplus(
        view_.free + found.idle + found.parked + found.behind + held_by_runners, kept_by_runners);
    found.behind = surplus(found.behind, surplus(deficit, found.idle + found.parked));
    found.parked = surplus(found.parked, surplus(deficit, found.idle));
    found.idle = surplus(found.idle, deficit);
    return found;
  }

  [[nodiscard]] Verdict judge(const JobStatus& job, Bytes promised) const {
    // Memory that a job is bringing back is neither free nor in its status until the copy is done.
    if (&job != &view_.self && job.has(Flag::evicted) && job.ask == Ask::idle)
      return {Kind::gather, Ask::idle};
    const Prospects room = prospects_of(job, promised);
    const Bytes lack = lack_of(job);
    // The headroom is worth a short wait, but neither a long one nor a copy of live memory. A job
    // that is running needs it for the kernels that it has yet to load.
    const bool spares_headroom = room.any_has_yet_to_release || room.any_releases ||
                                 (room.any_runs && !job.has(Flag::stepwise));
    if (lack == 0 || lack + (spares_headroom ? view_.headroom : 0) <= room.spare) return {Kind::go};
    if (lack <= room.spare + room.idle && (room.idle > 0 || room.any_releases))
      return {Kind::gather, Ask::idle};
    if (lack > room.spare && lack <= room.spare + room.idle + room.parked) {
      return evict(job, lack - room.spare - room.idle,
                   [&](const JobStatus& other) { return gives_way(other, job); });
    }
    if (room.any_can_yield && lack <= room.after_turns) return {Kind::await, Ask::turn};
    if (const Bytes missing = surplus(lack, room.spare + room.idle + room.parked);
        missing > 0 && missing <= room.behind) {
      return evict(job, missing, [&](const JobStatus& other) { return waits_behind(other, job); });
    }
    return {Kind::blocked};
  }

  /// Asks the last in line who `may_move` for `missing` bytes, or for as many as it has.
  template <typename Filter>
  [[nodiscard]] Verdict evict(const JobStatus& job, Bytes missing, const Filter& may_move) const {
    for (const JobStatus* other : std::views::reverse(jobs_)) {
      if (other == &job || other->movable == 0 || !may_move(*other)) continue;
      // The pages that it is releasing are neither in its status nor free yet.
      if (job.victim == other->id && other->has(Flag::releasing)) {
        return {Kind::gather, Ask::idle, job.victim, job.victim_keeps};
      }
      // A job that is still rising would otherwise come back for every request.
      const Bytes ahead = std::min(job.guess, other->held / kCooperation.growth_part);
      const Bytes wanted = other->releasable + missing + view_.headroom + ahead;
      return {Kind::gather, Ask::idle, other->id, surplus(other->held, wanted)};
    }
    return {Kind::gather, Ask::idle};
  }

  /// When every job is stuck, one that cannot move gets the live memory of those before it too.
  [[nodiscard]] Verdict break_deadlock() const {
    const auto is_blocked = [&](const JobStatus* job) {
      return judge(*job, 0).kind == Kind::blocked;
    };
    const auto is_stalled = [](const JobStatus* job) { return job->has(Flag::stalled); };
    if ((prospects_of(view_.self, 0).any_runs && std::ranges::none_of(waiting_, is_stalled)) ||
        !std::ranges::all_of(waiting_, is_blocked))
      return {Kind::blocked};
    for (const JobStatus* job : waiting_) {
      // Two jobs must not take each other's memory by turns.
      if (job->movable > 0 || job->has(Flag::evicted) || job->held == 0) continue;
      const auto may_move = [&](const JobStatus& other) {
        return other.phase == Phase::waiting && !gives_way(other, *job) &&
               !other.is_teammate_of(*job);
      };
      const Prospects room = prospects_of(*job, 0);
      const Bytes missing = surplus(lack_of(*job), room.spare + room.idle + room.parked);
      Bytes movable = 0;
      for (const JobStatus* other : waiting_)
        movable += other != job && may_move(*other) ? other->movable : 0;
      if (missing == 0 || missing > movable) continue;
      return job == &view_.self ? evict(*job, missing, may_move) : Verdict{};
    }
    const JobStatus* last = last_holder_if_all_wait();
    const bool all_have_tried = std::ranges::all_of(
        waiting_, [](const JobStatus* job) { return job->has(Flag::stepwise); });
    return {.kind = last == &view_.self && all_have_tried ? Kind::deadlock : Kind::blocked,
            .may_go_stepwise = last != nullptr};
  }

  /// The last in line who holds memory. Null if any could come free without a waiting job's doing.
  [[nodiscard]] const JobStatus* last_holder_if_all_wait() const {
    const auto is_stopped = [&](const JobStatus& job) {
      return job.has(Flag::cooperates) && !job.answers(view_.now);
    };
    if (!view_.others.gone.empty() || std::ranges::any_of(view_.others.present, is_stopped))
      return nullptr;
    const JobStatus* last = nullptr;
    for (const JobStatus* job : jobs_) {
      if (job->held <= job->reserved) continue;
      if (job->phase != Phase::waiting || job->has(Flag::releasing)) return nullptr;
      last = job;
    }
    return last;
  }

  [[nodiscard]] bool follows_stepwise_runner() const {
    return std::ranges::any_of(jobs_, [&](const JobStatus* job) {
      return job->phase == Phase::running && job->has(Flag::stepwise) && job->guess > 0 &&
             goes_before(*job, view_.self) && !job->is_teammate_of(view_.self);
    });
  }

  const View& view_;
  std::vector<const JobStatus*> jobs_;
  std::vector<const JobStatus*> waiting_;  ///< Without the job's own teammates.
};

}  // namespace

Verdict decide(const View& view) { return Line(view).verdict(); }

bool goes_before(const JobStatus& first, const JobStatus& second) {
  const auto place = [](const JobStatus& job) {
    const bool overdue = job.has(Flag::overdue);
    return std::tuple{!overdue, overdue ? 0 : -std::int64_t{job.priority}, job.ticket, job.id};
  };
  return place(first) < place(second);
}

bool takes_part(const JobStatus& status, Instant now) {
  return status.has(Flag::cooperates) && status.answers(now);
}

Bytes most_obtainable(const View& view, Duration timeout) {
  Bytes total = view.free;
  for (const JobStatus& job : view.others.gone) total += std::max(job.held, job.claim);
  for (const JobStatus& job : view.others.present) {
    if (!job.has(Flag::cooperates) ||
        std::chrono::abs(view.now - job.written) > kCooperation.wait_for_stopped) {
      continue;
    }
    const bool may_be_growing = job.phase == Phase::running || job.has(Flag::evicted);
    // One that is not parked is at work, or will be parked in a moment.
    const bool stays_still = job.has(Flag::parked) || job.has(Flag::in_turn_scope);
    const bool may_free = job.phase == Phase::waiting || job.has(Flag::releasing) || !stays_still ||
                          view.now - job.active < timeout;
    total += may_free && !job.is_teammate_of(view.self)
                 ? surplus(std::max(job.held, may_be_growing ? job.claim : 0), job.reserved)
                 : releasable_for(view.self, job) + job.movable;
  }
  return total;
}

Demands demands_on(const JobStatus& self, std::span<const JobStatus> others, Instant now) {
  Demands demands;
  for (const JobStatus& job : others) {
    if (job.phase != Phase::waiting || !takes_part(job, now)) continue;
    const bool is_teammate = job.is_teammate_of(self);
    const bool is_overdue = job.has(Flag::overdue);
    demands.any_waits = true;
    demands.is_short_of_time |= is_overdue && now - job.since < kCooperation.quiet_ends_turn;
    demands.idle |= job.ask == Ask::last_call ||
                    (job.ask >= Ask::idle && (self.phase != Phase::running || is_teammate));
    if (job.ask == Ask::turn && !is_teammate && (is_overdue || job.priority >= self.priority)) {
      demands.turn = true;
      demands.is_urgent |= is_overdue;
    }
    if (job.victim == self.id) demands.keep = std::min(demands.keep, job.victim_keeps);
  }
  return demands;
}

}  // namespace torch_pool
