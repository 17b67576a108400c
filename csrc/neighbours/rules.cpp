#include "neighbours/rules.h"

#include <ranges>
#include <tuple>

namespace torch_pool {
namespace {

using Kind = Verdict::Kind;

/// A job that is stopped may be continued, so it is waited for this long.
constexpr std::chrono::seconds kPatienceWithStopped{10};

Bytes lack_of(const Card& job) { return surplus(job.claim, job.held); }

bool is_trifle(Bytes size, Bytes beside) { return size <= beside / 32; }

/// A teammate runs on while it lends, so it soon has idle memory again. It is asked only once.
Bytes lendable_to(const Card& job, const Card& other) {
  return other.is_teammate_of(job) && other.lent > job.since ? 0 : other.lendable;
}

/// Whether `other` is outside its `turn()` blocks, and not about to go before `job`.
bool gives_way(const Card& other, const Card& job) {
  return other.has(Flag::parked) && (other.phase == Phase::resting || goes_before(job, other));
}

/// What the other jobs mean for one that waits.
struct Prospects {
  Bytes spare = 0;        ///< Free, and promised to nobody.
  Bytes idle = 0;         ///< To be had for the asking.
  Bytes parked = 0;       ///< Live, in jobs that are outside their `turn()` blocks.
  Bytes after_turns = 0;  ///< What would be spare if the running jobs ended their turns.
  bool any_runs = false;
  bool any_can_yield = false;
  bool any_gives = false;
  bool any_has_yet_to_lend = false;
};

/// The jobs that take part, in the order in which they would be served.
class Line {
 public:
  explicit Line(const Scene& scene) : scene_(scene), jobs_{&scene.self} {
    for (const Card& job : scene.others.present) {
      if (takes_part(job, scene.now)) jobs_.push_back(&job);
    }
    std::ranges::sort(jobs_, [](const Card* a, const Card* b) { return goes_before(*a, *b); });
    for (const Card* job : jobs_) {
      if (job->phase == Phase::waiting && (job == &scene.self || !job->is_teammate_of(scene.self)))
        waiting_.push_back(job);
    }
  }

  [[nodiscard]] Verdict verdict() const {
    Verdict verdict = serve_in_order();
    verdict.ahead =
        static_cast<std::size_t>(std::ranges::find(waiting_, &scene_.self) - waiting_.begin());
    return verdict;
  }

 private:
  /// A job that is blocked lets those behind it pass. Any other lets only very small ones pass.
  [[nodiscard]] Verdict serve_in_order() const {
    Bytes promised = 0;
    bool is_first_blocked = true;
    for (const Card* job : waiting_) {
      Verdict verdict = judge(*job, promised);
      if (job == &scene_.self) {
        if (verdict.kind != Kind::blocked) return verdict;
        if (promised > 0) return {};
        verdict = break_deadlock();
        verdict.may_go_modestly |= is_first_blocked && !follows_modest_runner();
        return verdict;
      }
      if (verdict.kind == Kind::gather || verdict.kind == Kind::await) {
        const bool slips_past = is_trifle(scene_.self.claim, std::max(job->claim, scene_.free)) &&
                                judge(scene_.self, promised).kind == Kind::go;
        return {slips_past ? Kind::go : Kind::queue};
      }
      if (verdict.kind == Kind::go) promised += lack_of(*job) + job->guess;
      if (verdict.kind == Kind::blocked) is_first_blocked = false;
    }
    return {};
  }

  [[nodiscard]] Prospects prospects_of(const Card& job, Bytes promised) const {
    Prospects found;
    Bytes held_by_runners = 0;
    Bytes kept_by_runners = promised;
    for (const Card* other : jobs_) {
      if (other == &job) continue;
      found.any_gives |= other->has(Flag::giving);
      if (other->phase != Phase::running || other->is_teammate_of(job)) {
        found.idle += lendable_to(job, *other);
        found.any_has_yet_to_lend |= other->lendable > 0 && other->lent < job.since;
        found.parked += gives_way(*other, job) ? other->movable : 0;
        continue;
      }
      const Bytes wants = std::max(other->held, other->claim);
      // A mere guess is no reason to hold up a job that is very small.
      const bool respects_guess = goes_before(*other, job) && !is_trifle(job.claim, scene_.free);
      const Bytes with_guess = wants + (respects_guess ? other->guess : 0);
      promised += with_guess - other->held;
      held_by_runners += other->held;
      kept_by_runners += other->keeps < wants ? other->keeps : with_guess;
      found.any_runs = true;
      found.any_can_yield |= other->keeps < wants;
    }
    // Memory that is handed over goes first to those who were promised more than is free.
    const Bytes deficit = surplus(promised, scene_.free);
    found.spare = surplus(scene_.free, promised);
    found.after_turns =
        surplus(scene_.free + found.idle + found.parked + held_by_runners, kept_by_runners);
    found.parked = surplus(found.parked, surplus(deficit, found.idle));
    found.idle = surplus(found.idle, deficit);
    return found;
  }

  [[nodiscard]] Verdict judge(const Card& job, Bytes promised) const {
    // Memory that a job is bringing back is neither free nor on its card until the copy is done.
    if (&job != &scene_.self && job.has(Flag::evicted) && job.plea == Plea::idle)
      return {Kind::gather, Plea::idle};
    const Prospects room = prospects_of(job, promised);
    const Bytes lack = lack_of(job);
    // The headroom is worth a short wait, but neither a long one nor a copy of live memory. A job
    // that is running needs it for the kernels that it has yet to load.
    const bool spares_headroom =
        room.any_has_yet_to_lend || room.any_gives || (room.any_runs && !job.has(Flag::modest));
    if (lack == 0 || lack + (spares_headroom ? scene_.headroom : 0) <= room.spare)
      return {Kind::go};
    if (lack <= room.spare + room.idle && (room.idle > 0 || room.any_gives))
      return {Kind::gather, Plea::idle};
    if (lack > room.spare && lack <= room.spare + room.idle + room.parked) {
      return evict(job, lack - room.spare - room.idle,
                   [&](const Card& other) { return gives_way(other, job); });
    }
    if (room.any_can_yield && lack <= room.after_turns) return {Kind::await, Plea::turn};
    return {Kind::blocked};
  }

  /// Asks the last in line who `may_move` for `missing` bytes, or for as many as it has.
  template <typename Filter>
  [[nodiscard]] Verdict evict(const Card& job, Bytes missing, const Filter& may_move) const {
    for (const Card* other : std::views::reverse(jobs_)) {
      if (other == &job || other->movable == 0 || !may_move(*other)) continue;
      // A job that is still rising would otherwise come back for every request.
      const Bytes ahead = std::min(job.guess, other->held / 16);
      const Bytes wanted = other->lendable + missing + scene_.headroom + ahead;
      return {Kind::gather, Plea::idle, other->id, surplus(other->held, wanted)};
    }
    return {Kind::gather, Plea::idle};
  }

  /// When every job is stuck halfway up, the first who can be helped gets the others' live memory.
  [[nodiscard]] Verdict break_deadlock() const {
    const auto is_blocked = [&](const Card* job) { return judge(*job, 0).kind == Kind::blocked; };
    const auto is_stalled = [](const Card* job) { return job->has(Flag::stalled); };
    if ((prospects_of(scene_.self, 0).any_runs && std::ranges::none_of(waiting_, is_stalled)) ||
        !std::ranges::all_of(waiting_, is_blocked))
      return {Kind::blocked};
    for (const Card* job : waiting_) {
      // Two jobs must not take each other's memory by turns.
      const bool stays_put = job->movable == 0 && !job->has(Flag::evicted) && job->held > 0;
      const auto may_move = [&](const Card& other) {
        return other.phase == Phase::waiting && !gives_way(other, *job) &&
               (stays_put || goes_before(*job, other));
      };
      const Prospects room = prospects_of(*job, 0);
      const Bytes missing = surplus(lack_of(*job), room.spare + room.idle + room.parked);
      Bytes movable = 0;
      for (const Card* other : waiting_)
        movable += other != job && may_move(*other) ? other->movable : 0;
      if (missing == 0 || missing > movable) continue;
      return job == &scene_.self ? evict(*job, missing, may_move) : Verdict{};
    }
    const Card* last = last_holder_if_all_wait();
    const bool all_have_tried =
        std::ranges::all_of(waiting_, [](const Card* job) { return job->has(Flag::modest); });
    return {.kind = last == &scene_.self && all_have_tried ? Kind::deadlock : Kind::blocked,
            .may_go_modestly = last != nullptr};
  }

  /// The last in line who holds memory. Null if any could come free without a waiting job's doing.
  [[nodiscard]] const Card* last_holder_if_all_wait() const {
    const auto is_stopped = [&](const Card& job) {
      return job.has(Flag::cooperates) && !job.answers(scene_.now);
    };
    if (!scene_.others.gone.empty() || std::ranges::any_of(scene_.others.present, is_stopped))
      return nullptr;
    const Card* last = nullptr;
    for (const Card* job : jobs_) {
      if (job->held <= job->reserved) continue;
      if (job->phase != Phase::waiting || job->has(Flag::giving)) return nullptr;
      last = job;
    }
    return last;
  }

  [[nodiscard]] bool follows_modest_runner() const {
    return std::ranges::any_of(jobs_, [&](const Card* job) {
      return job->phase == Phase::running && job->has(Flag::modest) && job->guess > 0 &&
             goes_before(*job, scene_.self) && !job->is_teammate_of(scene_.self);
    });
  }

  const Scene& scene_;
  std::vector<const Card*> jobs_;
  std::vector<const Card*> waiting_;  ///< Without the job's own teammates.
};

}  // namespace

Verdict decide(const Scene& scene) { return Line(scene).verdict(); }

bool goes_before(const Card& first, const Card& second) {
  const auto place = [](const Card& job) {
    const bool overdue = job.has(Flag::overdue);
    return std::tuple{!overdue, overdue ? 0 : -std::int64_t{job.priority}, job.ticket, job.id};
  };
  return place(first) < place(second);
}

bool takes_part(const Card& card, Instant now) {
  return card.has(Flag::cooperates) && card.answers(now);
}

Bytes within_hope(const Scene& scene, Duration patience) {
  Bytes total = scene.free;
  for (const Card& job : scene.others.gone) total += std::max(job.held, job.claim);
  for (const Card& job : scene.others.present) {
    if (!job.has(Flag::cooperates) ||
        std::chrono::abs(scene.now - job.written) > kPatienceWithStopped) {
      continue;
    }
    const bool may_be_growing = job.phase == Phase::running || job.has(Flag::evicted);
    const bool may_free =
        job.phase == Phase::waiting || job.has(Flag::giving) || scene.now - job.active < patience;
    total += may_free && !job.is_teammate_of(scene.self)
                 ? surplus(std::max(job.held, may_be_growing ? job.claim : 0), job.reserved)
                 : lendable_to(scene.self, job) + job.movable;
  }
  return total;
}

Demands demands_on(const Card& self, std::span<const Card> others, Instant now) {
  Demands demands;
  for (const Card& job : others) {
    if (job.phase != Phase::waiting || !takes_part(job, now)) continue;
    const bool is_teammate = job.is_teammate_of(self);
    const bool is_overdue = job.has(Flag::overdue);
    demands.any_waits = true;
    demands.idle |= job.plea == Plea::last_call ||
                    (job.plea >= Plea::idle && (self.phase != Phase::running || is_teammate));
    if (job.plea == Plea::turn && !is_teammate && (is_overdue || job.priority >= self.priority)) {
      demands.turn = true;
      demands.is_urgent |= is_overdue;
    }
    if (job.victim == self.id) demands.keep = std::min(demands.keep, job.victim_keeps);
  }
  return demands;
}

}  // namespace torch_pool
