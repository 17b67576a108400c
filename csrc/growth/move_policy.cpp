#include "growth/move_policy.h"

#include <algorithm>
#include <utility>

namespace torch_pool {
namespace {

/// Times are in microseconds.
struct MoveTuning {
  /// The pool grows this far beyond its peak in use before it moves pages.
  double usual_slack = 0.005;
  /// Up to this share of the peak, a little more memory is a better bargain than moves.
  double cheap_growth = 0.02;
  /// While its layout settles, a job may spend so much time on moves, plus so many moves of each
  /// page, and so much on fences. After that, it may spend this share of its time.
  double time_to_settle = 150'000, moves_to_settle = 4, time_for_fences = 75'000;
  double share_of_time = 0.01;
  /// A loop that takes loans will stop moving pages by itself, so it is charged only this share.
  double charged_for_a_loan = 0.5;
  /// What the driver takes to map a page and to remove that mapping later.
  double time_of_a_move = 53;
  /// The same to record an event on each of PyTorch's streams, and to see them pass.
  double time_of_a_fence = 200;
  /// A job with more places that miss than this is no loop.
  std::size_t points_remembered = 4096;
  /// A new cause of moves shows after at most so many of them.
  int longest_lead = 64;
};
constexpr MoveTuning kMoves;

/// A share of a small pool would be less than one page, so it is taken of at least 1 GiB.
Bytes share_of(Bytes peak, double share) {
  return static_cast<Bytes>(share * static_cast<double>(std::max(peak, kGiB)));
}

}  // namespace

void MovePolicy::start_again() {
  forget_misses();
  spent_ = spent_on_fences_ = 0;
}

void MovePolicy::forget_misses() {
  points_.clear();
  moved_by_size_.clear();
  is_looping_ = false;
}

Bytes MovePolicy::ceiling(Bytes peak, Bytes request) {
  if (slack_) return peak + share_of(peak, *slack_);
  if (prefers_growth()) return kUnlimited;
  // Tensors that are replaced one by one, each by a larger one, need room for one more of them.
  return peak + share_of(peak, kMoves.usual_slack) +
         (request < share_of(peak, kMoves.cheap_growth) ? request : 0);
}

bool MovePolicy::wants_loan(Point point, Bytes size) const {
  const auto moved = moved_by_size_.find(size);
  return moved != moved_by_size_.end() && moved->second >= size / 2 &&
         (is_looping_ || points_.contains(point));
}

Bytes MovePolicy::ceiling_for_loans(Bytes peak) const {
  return peak + share_of(peak, std::max(kMoves.cheap_growth, slack_.value_or(0)));
}

bool MovePolicy::prefers_growth() {
  const double work = work_done(stats_);
  double earned = kMoves.share_of_time * (work - std::exchange(work_, work));
  for (double* spent : {&spent_, &spent_on_fences_}) {
    const double repaid = std::min(*spent, earned);
    *spent -= repaid;
    earned -= repaid;
  }
  return !slack_ &&
         spent_ > kMoves.time_to_settle + (kMoves.moves_to_settle * kMoves.time_of_a_move *
                                           static_cast<double>(table_.count()));
}

bool MovePolicy::pay_for_fence() {
  if (prefers_growth() || (!slack_ && spent_on_fences_ > kMoves.time_for_fences)) return false;
  spent_on_fences_ += kMoves.time_of_a_fence;
  return true;
}

void MovePolicy::note_move(Point point, Bytes size, std::size_t pages, Bytes moved) {
  // Moves that the limit forces do not count against those that the job may choose later.
  const double charged = wants_loan(point, size) ? kMoves.charged_for_a_loan : 1;
  if (!prefers_growth()) spent_ += charged * kMoves.time_of_a_move * static_cast<double>(pages);
  if (points_.size() >= kMoves.points_remembered) forget_misses();
  const bool is_new_point = points_.insert(point).second;
  const bool is_new_size = !moved_by_size_.contains(size);
  moved_by_size_[size] += moved;
  is_looping_ = !is_new_point || (is_looping_ && !is_new_size);
}

void MovePolicy::note_choice(bool is_forced) {
  forced_lead_ =
      std::clamp(forced_lead_ + (is_forced ? 1 : -1), -kMoves.longest_lead, kMoves.longest_lead);
}

MoveCause MovePolicy::cause() const {
  if (forced_lead_ > 0) return MoveCause::at_limit;
  return slack_ ? MoveCause::chosen_slack : MoveCause::changing_shapes;
}

}  // namespace torch_pool
