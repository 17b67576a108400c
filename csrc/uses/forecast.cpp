#include "uses/forecast.h"

#include <utility>

#include "base/hash.h"

namespace torch_pool {
namespace {

struct ForecastTuning {
  /// Events. A step of a large model has some ten thousand for each pass.
  Forecast::Tick memory = 1U << 18U;
  /// So many events share one peak, which makes a long look ahead cheap.
  Forecast::Tick group = 64;
  /// The first step spills, the second is the first whole one, and the third is planned from that.
  Forecast::Tick visits_to_settle = 3;
  /// A few events in a row may repeat earlier ones by chance, but not so many.
  Forecast::Tick proof_of_a_loop = 12;
  /// What is made within so many events of a peak is still in use there.
  Forecast::Tick climb = 24;
  /// A server may start a thread for each request.
  std::size_t most_threads = 1024;
};
constexpr ForecastTuning kForecast;

}  // namespace

Forecast::Key Forecast::combine(Key first, Key second) {
  const Key mixed = scattered(first) + second + 1;
  return scattered(mixed ^ (mixed >> 29U));
}

void Forecast::advance(const Event& event) {
  if (++now_ % kForecast.memory == 0 || trails_.size() > kForecast.most_threads) forget_old();
  Trail& trail = trails_[std::this_thread::get_id()];
  if (event.anchor != 0) {
    trail.place = combine(std::exchange(trail.anchor, event.anchor), event.anchor);
  }
  place_ = trail.place = combine(trail.place, event.action);

  remember({place_, event.need, event.taken});

  const Tick before = std::exchange(visits_[place_], now_);
  known_in_a_row_ = before != 0 ? known_in_a_row_ + 1 : 0;
  if (before == 0) return;
  // A place may come round within a step, and what followed it last is then not what follows now.
  if (lag_ == 0 || moment_at(now_ - lag_).place != place_) lag_ = now_ - before;
  if (const Bytes then = moment_at(now_ - lag_).taken; event.taken > 0 && then > 0) {
    note_ratio(static_cast<double>(event.taken) / static_cast<double>(then));
  }
  if (event.anchor != 0) note_return(now_ - before);
}

const Forecast::Moment& Forecast::moment_at(Tick time) const {
  return moments_[time % kForecast.memory];
}

void Forecast::remember(const Moment& moment) {
  moments_.resize(kForecast.memory);
  peaks_.resize(kForecast.memory / kForecast.group);
  const Tick at = now_ % kForecast.memory;
  Tick& peak = peaks_[at / kForecast.group];
  if (at % kForecast.group == 0 || moment.need > moment_at(peak).need) peak = now_;
  moments_[at] = moment;
  step_peaks_.front() = std::max(step_peaks_.front(), moment.need);
}

/// One odd size must not make the whole batch seem larger.
void Forecast::note_ratio(double ratio) {
  ratios_.at(ratios_noted_++ % ratios_.size()) = ratio;
  auto sorted = ratios_;
  std::ranges::sort(sorted);
  scale_ = sorted[sorted.size() / 2];
}

/// One place marks the end of each step. Another takes over if it comes round much less often, as
/// an optimizer does after several passes, or if the first has stopped coming.
void Forecast::note_return(Tick interval) {
  const bool is_mark = place_ == step_place_;
  const bool is_better = 2 * interval > 3 * step_length_ || now_ - last_return_ > 2 * step_length_;
  if (!is_mark && (!is_better || known_in_a_row_ < kForecast.proof_of_a_loop)) return;
  // What has happened since the last end may be a small part of a step, with none of its peak.
  if (is_mark || now_ - step_start_ >= step_length_) {
    step_peaks_ = {0, step_peaks_[0], step_peaks_[1]};
    step_start_ = now_;
    has_step_ended_ = true;
  }
  step_place_ = place_;
  step_length_ = interval;
  last_return_ = now_;
}

bool Forecast::is_settled() const { return now_ >= kForecast.visits_to_settle * visits_.size(); }

bool Forecast::take_step_end() { return std::exchange(has_step_ended_, false); }

std::optional<Forecast::Next> Forecast::after(Key use) const {
  const auto found = uses_.find(use);
  return found != uses_.end() ? std::optional(found->second.next) : std::nullopt;
}

std::optional<Forecast::Tick> Forecast::time_of_peak(Tick events) const {
  if (lag_ == 0 || lag_ + kForecast.group >= kForecast.memory) return std::nullopt;
  Tick peak = now_ - lag_;
  for (Tick at = peak, last = peak + std::min(events, lag_); at <= last;) {
    const bool is_whole = at % kForecast.group == 0 && at + kForecast.group <= last;
    const Tick time = is_whole ? peaks_[at % kForecast.memory / kForecast.group] : at;
    if (moment_at(time).need > moment_at(peak).need) peak = time;
    at += is_whole ? kForecast.group : 1;
  }
  return peak;
}

Bytes Forecast::climb(Tick events) const {
  const Tick peak = time_of_peak(events).value_or(0);
  Bytes climb = 0;
  for (Tick at = std::max(surplus(peak, kForecast.climb), now_ - lag_); at < peak; ++at) {
    climb = std::max(climb, moment_at(peak).need - moment_at(at).need);
  }
  return static_cast<Bytes>(scale_ * static_cast<double>(climb));
}

Bytes Forecast::peak(Tick events) const {
  const std::optional<Tick> time = time_of_peak(events);
  if (!time) return 0;
  const auto rise = static_cast<double>(moment_at(*time).need - moment_at(now_ - lag_).need);
  // The first of several passes adds gradients, which the later ones do not add again.
  const auto most = static_cast<double>(std::ranges::max(step_peaks_)) * std::max(scale_, 1.0);
  return static_cast<Bytes>(
      std::min(static_cast<double>(moment_at(now_).need) + (scale_ * rise), most));
}

void Forecast::forget_old() {
  const Tick oldest = surplus(now_, kForecast.memory);
  std::erase_if(visits_, [&](const auto& each) { return each.second < oldest; });
  std::erase_if(uses_, [&](const auto& each) { return each.second.time < oldest; });
  if (trails_.size() > kForecast.most_threads) trails_.clear();
}

}  // namespace torch_pool
