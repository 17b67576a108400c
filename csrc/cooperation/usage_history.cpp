#include "cooperation/usage_history.h"

#include <cmath>

namespace torch_pool {

void UsageHistory::note_high(Bytes high, Duration time_run) {
  recent_rise_ *= std::exp(-time_run / Seconds(kCooperation.rise_fades));
  recent_rise_ += static_cast<double>(surplus(high, peak()));
  top_ = std::max(top_, high);
  if (peak() > peak_of_spans_ + (peak_of_spans_ / kCooperation.growth_part)) {
    peak_of_spans_ = peak();
    spans_ = {};
    has_rebounded_ = false;
  }
}

void UsageHistory::end_turn(bool forgets) {
  if (forgets) earlier_tops_.clear();
  if (earlier_tops_.size() == kCooperation.turns_remembered) earlier_tops_.pop_front();
  earlier_tops_.push_back(std::exchange(top_, 0));
  earlier_peak_ = std::ranges::max(earlier_tops_);
  peak_of_spans_ = std::min(peak_of_spans_, earlier_peak_);
  recent_rise_ = 0;
}

Bytes UsageHistory::guess(Bytes wanted) const {
  return kCooperation.rise_factor * (static_cast<Bytes>(recent_rise_) + surplus(wanted, peak()));
}

void UsageHistory::start_watching(Instant now) {
  span_began_ = now;
  span_length_ = kCooperation.first_span;
}

void UsageHistory::note_request(Bytes live, Bytes size, Instant now) {
  if (now - span_began_ > span_length_) {
    spans_ = {Span{}, spans_[0]};
    span_began_ = now;
    span_length_ =
        std::clamp<Duration>(2 * span_length_, kCooperation.first_span, kCooperation.longest_span);
  }
  const Bytes reached = std::exchange(after_last_request_, live + size);
  spans_[0].high = std::max(spans_[0].high, reached);
  if (!is_near_trough(reached)) has_rebounded_ = true;
  if (live + tolerance() < trough()) has_rebounded_ = false;
  spans_[0].low = std::min(spans_[0].low, live);
}

bool UsageHistory::is_near_trough(Bytes live) const {
  return surplus(live, tolerance()) <= trough();
}

Bytes UsageHistory::tolerance() const {
  return surplus(std::max(spans_[0].high, spans_[1].high), trough()) / kCooperation.negligible_part;
}

}  // namespace torch_pool
