#include "growth/regrowth.h"

namespace torch_pool {
namespace {

struct RegrowthTuning {
  /// A step is costly if growing back in the usual pages would take this share of its time.
  double costly_share = 0.25;
  /// What the driver takes to create, map, unmap and release the usual pages, for each MiB.
  double microseconds_per_mib = 81.0 / 8;
  /// One `empty_cache()` may only mark the end of a phase.
  int steps_to_a_habit = 2;
  /// The largest step is forgotten by this share with each later one.
  Bytes steps_to_forget = 16;
  /// A step that runs this many times as long as the recent ones is something else.
  double longest_step = 4;
  /// Pages that are split strand about a tenth, and a later step may be much larger. So the job
  /// must be this far from its limit.
  double fullest_to_split = 0.5;
  /// The stock allocator gives a segment of its own to a request from this size up.
  Bytes least_private = 10 * kMiB;
  /// A smaller block that spans two such pages keeps 1.2 times the stock allocator's 20 MiB.
  Bytes shared_page = 12 * kMiB;
  /// A 32nd of the need is left for what the usual pages strand.
  Bytes need_per_margin = 32;
  /// Idle private pages may add an eighth to the need.
  Bytes need_per_idle = 8;
  /// Once this many times the need was created, sizes do not repeat, and shared pages cost less.
  Bytes most_created_per_need = 2;
  /// A fence costs as much as releasing five pages, so a step gets only a few.
  Bytes fences_per_step = 6;
};
constexpr RegrowthTuning kRegrowth;

}  // namespace

void Regrowth::note_trim(Bytes released, Bytes need) {
  if (released == 0) return;  // Jobs often empty the cache twice in a row.
  const double now = work_done(stats_);
  const double work = now - std::exchange(work_at_start_, now);
  const double cost = kRegrowth.microseconds_per_mib * static_cast<double>(released) / kMiB;
  if (costly_steps_ == 0) need_ = 0, step_work_ = 0;
  costly_steps_ = cost > kRegrowth.costly_share * work
                      ? std::min(costly_steps_ + 1, kRegrowth.steps_to_a_habit)
                      : 0;
  need_ = std::max(need, need_ - (need_ / kRegrowth.steps_to_forget));
  step_work_ = std::max(work, step_work_ - (step_work_ / kRegrowth.steps_to_forget));
  spare_.reset();
  wasted_ = created_ = high_since_fence_ = 0;
}

bool Regrowth::is_under_way() const {
  return costly_steps_ == kRegrowth.steps_to_a_habit &&
         work_done(stats_) - work_at_start_ <= kRegrowth.longest_step * step_work_ &&
         created_ <= kRegrowth.most_created_per_need * need_;
}

void Regrowth::set_limit(Bytes limit) {
  limit_ = limit;
  spare_ = surplus(limit, need_ + (need_ / kRegrowth.need_per_margin)) / 2;
}

bool Regrowth::may_split() const {
  const Bytes most = std::max(need_, stats_.held_bytes.all.current);
  return static_cast<double>(most) <= kRegrowth.fullest_to_split * static_cast<double>(limit_);
}

Bytes Regrowth::private_page_for(Bytes size) const {
  const Bytes page = round_up(size, granularity_);
  return size >= kRegrowth.least_private && wasted_ + (page - size) <= spare_ ? page : 0;
}

void Regrowth::note_private_page(Bytes size) {
  created_ += size;
  wasted_ += round_up(size, granularity_) - size;
}

Bytes Regrowth::shared_page() const {
  const bool has_room = spare_ >= need_ / kRegrowth.need_per_margin;
  return has_room ? round_up(kRegrowth.shared_page, granularity_) : 0;
}

Bytes Regrowth::ceiling() const {
  if (may_split()) return kUnlimited;
  const Bytes need = std::max(need_, stats_.active_bytes.all.current);
  return need + wasted_ + (need / kRegrowth.need_per_idle);
}

bool Regrowth::claim_fence() {
  const Bytes live = stats_.live_bytes.all.current;
  high_since_fence_ = std::max(high_since_fence_, live);
  if (!is_under_way() || high_since_fence_ - live < created_ / kRegrowth.fences_per_step + 1) {
    return false;
  }
  high_since_fence_ = live;
  return true;
}

}  // namespace torch_pool
