#include "neighbours/habits.h"

#include <cmath>

namespace torch_pool {
namespace {

constexpr std::size_t kTurnsRemembered = 16;

/// A job whose peak is rising is expected to rise this many times as far again as it just did.
/// Jobs that start together then leave most of the device to the first of them.
constexpr Bytes kRiseFactor = 7;
constexpr std::chrono::duration<double> kRiseFades{1};

/// Each span is twice as long as the one before, so that one of them covers a whole step.
constexpr Duration kFirstSpan = std::chrono::seconds(1);
constexpr Duration kLongestSpan = std::chrono::minutes(1);

}  // namespace

void Habits::note_high(Bytes high, Duration time_run) {
  recent_rise_ *= std::exp(-time_run / kRiseFades);
  recent_rise_ += static_cast<double>(surplus(high, peak()));
  top_ = std::max(top_, high);
  // A job that has grown, as by an optimizer's state, may never come back to its old low point.
  if (peak() > peak_of_spans_ + (peak_of_spans_ / 16)) {
    peak_of_spans_ = peak();
    spans_ = {};
    has_rebounded_ = false;
  }
}

void Habits::end_turn(bool forgets) {
  if (forgets) earlier_tops_.clear();
  if (earlier_tops_.size() == kTurnsRemembered) earlier_tops_.pop_front();
  earlier_tops_.push_back(std::exchange(top_, 0));
  earlier_peak_ = std::ranges::max(earlier_tops_);
  peak_of_spans_ = std::min(peak_of_spans_, earlier_peak_);
  recent_rise_ = 0;
}

Bytes Habits::guess(Bytes wanted) const {
  return kRiseFactor * (static_cast<Bytes>(recent_rise_) + surplus(wanted, peak()));
}

void Habits::start_watching(Instant now) {
  span_began_ = now;
  span_length_ = kFirstSpan;
}

void Habits::note_request(Bytes live, Bytes size, Instant now) {
  if (now - span_began_ > span_length_) {
    spans_ = {Span{}, spans_[0]};
    span_began_ = now;
    span_length_ = std::clamp(2 * span_length_, kFirstSpan, kLongestSpan);
  }
  const Bytes reached = std::exchange(after_last_request_, live + size);
  spans_[0].high = std::max(spans_[0].high, reached);
  if (!is_near_trough(reached)) has_rebounded_ = true;
  if (live + tolerance() < trough()) has_rebounded_ = false;
  spans_[0].low = std::min(spans_[0].low, live);
}

bool Habits::is_near_trough(Bytes live) const { return surplus(live, tolerance()) <= trough(); }

Bytes Habits::tolerance() const {
  return surplus(std::max(spans_[0].high, spans_[1].high), trough()) / 32;
}

}  // namespace torch_pool
