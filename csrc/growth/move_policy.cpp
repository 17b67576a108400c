#include "growth/move_policy.h"

#include <algorithm>
#include <utility>

namespace torch_pool {
namespace {

constexpr double kUsualSlack = 0.005;
/// Up to this share of the peak, a little more memory is a better bargain than moves.
constexpr double kCheapGrowth = 0.02;

/// While its layout settles, a job may spend so many microseconds, and so many moves of each page.
constexpr double kTimeToSettle = 150'000;
constexpr double kTimeToSettleFences = kTimeToSettle / 2;
constexpr double kMovesToSettle = 4;
/// A loop that takes loans will stop moving pages by itself, so it is charged only this share.
constexpr double kChargedForALoan = 0.5;
constexpr double kShareOfTime = 0.01;
/// What the driver takes to map a page and to remove that mapping later, in microseconds.
constexpr double kTimeOfAMove = 53;
/// The same to record an event on each of PyTorch's streams, and to see them pass.
constexpr double kTimeOfAFence = 200;

constexpr std::size_t kRemembered = 4096;
/// A new cause of moves shows after at most so many of them.
constexpr int kLongestLead = 64;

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
  return peak + share_of(peak, kUsualSlack) +
         (request < share_of(peak, kCheapGrowth) ? request : 0);
}

bool MovePolicy::wants_loan(Point point, Bytes size) const {
  const auto moved = moved_by_size_.find(size);
  return moved != moved_by_size_.end() && moved->second >= size / 2 &&
         (is_looping_ || points_.contains(point));
}

Bytes MovePolicy::ceiling_for_loans(Bytes peak) const {
  return peak + share_of(peak, std::max(kCheapGrowth, slack_.value_or(0)));
}

bool MovePolicy::prefers_growth() {
  const double work = work_done(stats_);
  double earned = kShareOfTime * (work - std::exchange(work_, work));
  for (double* spent : {&spent_, &spent_on_fences_}) {
    const double repaid = std::min(*spent, earned);
    *spent -= repaid;
    earned -= repaid;
  }
  return !slack_ && spent_ > kTimeToSettle + (kMovesToSettle * kTimeOfAMove *
                                              static_cast<double>(table_.count()));
}

bool MovePolicy::pay_for_fence() {
  if (prefers_growth() || (!slack_ && spent_on_fences_ > kTimeToSettleFences)) return false;
  spent_on_fences_ += kTimeOfAFence;
  return true;
}

void MovePolicy::note_move(Point point, Bytes size, std::size_t pages, Bytes moved) {
  // Moves that the limit forces do not count against those that the job may choose later.
  const double charged = wants_loan(point, size) ? kChargedForALoan : 1;
  if (!prefers_growth()) spent_ += charged * kTimeOfAMove * static_cast<double>(pages);
  if (points_.size() >= kRemembered) forget_misses();
  const bool is_new_point = points_.insert(point).second;
  const bool is_new_size = !moved_by_size_.contains(size);
  moved_by_size_[size] += moved;
  is_looping_ = !is_new_point || (is_looping_ && !is_new_size);
}

void MovePolicy::note_choice(bool is_forced) {
  forced_lead_ = std::clamp(forced_lead_ + (is_forced ? 1 : -1), -kLongestLead, kLongestLead);
}

MoveCause MovePolicy::cause() const {
  if (forced_lead_ > 0) return MoveCause::at_limit;
  return slack_ ? MoveCause::chosen_slack : MoveCause::changing_shapes;
}

}  // namespace torch_pool
