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
  note_need(event.need);
  Trail& trail = trails_[std::this_thread::get_id()];
  if (event.anchor != 0) {
    trail.place = combine(std::exchange(trail.anchor, event.anchor), event.anchor);
  }
  place_ = trail.place = combine(trail.place, event.action);

  const Visit before = std::exchange(visits_[place_], {event.taken, now_});
  known_in_a_row_ = before.time != 0 ? known_in_a_row_ + 1 : 0;
  if (before.time == 0) return;
  lag_ = now_ - before.time;
  if (event.taken > 0 && before.taken > 0) {
    note_ratio(static_cast<double>(event.taken) / static_cast<double>(before.taken));
  }
  if (event.anchor != 0) note_return(lag_);
}

void Forecast::note_need(Bytes need) {
  needs_.resize(kForecast.memory);
  peaks_.resize(kForecast.memory / kForecast.group);
  const Tick at = now_ % kForecast.memory;
  Bytes& peak = peaks_[at / kForecast.group];
  peak = at % kForecast.group == 0 ? need : std::max(peak, need);
  needs_[at] = need;
  step_peaks_.front() = std::max(step_peaks_.front(), need);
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

Bytes Forecast::peak(Tick events) const {
  if (lag_ == 0 || lag_ + kForecast.group >= kForecast.memory) return 0;
  const Tick first = now_ - lag_;
  const Tick last = first + std::min(events, lag_);
  Bytes peak = 0;
  for (Tick at = first; at <= last;) {
    const bool is_whole = at % kForecast.group == 0 && at + kForecast.group <= last;
    const Tick slot = at % kForecast.memory;
    peak = std::max(peak, is_whole ? peaks_[slot / kForecast.group] : needs_[slot]);
    at += is_whole ? kForecast.group : 1;
  }
  const auto rise = static_cast<double>(peak - needs_[first % kForecast.memory]);
  // The first of several passes adds gradients, which the later ones do not add again.
  const auto most = static_cast<double>(std::ranges::max(step_peaks_)) * std::max(scale_, 1.0);
  return static_cast<Bytes>(
      std::min(static_cast<double>(needs_[now_ % kForecast.memory]) + (scale_ * rise), most));
}

void Forecast::forget_old() {
  const auto is_old = [&](const auto& each) { return each.second.time + kForecast.memory < now_; };
  std::erase_if(visits_, is_old);
  std::erase_if(uses_, is_old);
  if (trails_.size() > kForecast.most_threads) trails_.clear();
}

}  // namespace torch_pool
