#include "offload/meter.h"

namespace torch_pool {
namespace {

struct MeterTuning {
  /// Each has two events, and the host can be far ahead of the device.
  std::size_t most_spans = 16384;
  /// Checkpointing runs the forward pass twice, which adds about a quarter to a step. So a smaller
  /// loss is not worth a change of the script.
  double share_worth_a_remedy = 0.25;
};
constexpr MeterTuning kMeter;

bool names_any(std::string_view name, std::initializer_list<std::string_view> words) {
  return std::ranges::any_of(
      words, [&](std::string_view word) { return name.find(word) != std::string_view::npos; });
}

std::string in_milliseconds(Seconds time) {
  return std::to_string(std::chrono::round<std::chrono::milliseconds>(time).count()) + " ms";
}

}  // namespace

std::string_view OffloadReport::remedy() const {
  if (spilled > 0 && names_any(busiest, {"softmax", "nll_loss", "cross_entropy"})) {
    return "The logits do not fit. Compute the loss in chunks of tokens.";
  }
  if (names_any(busiest, {"_foreach_"})) {
    return "The optimizer goes over its state several times. With fused=True it does so once.";
  }
  if (spilled > 0) {
    return "One operator's tensors do not fit together. Use a smaller batch, or call it on chunks.";
  }
  if (waiting + time_in_place <= kMeter.share_worth_a_remedy * time) return "";
  if (activations >= std::max(weights, state)) {
    return "Gradient checkpointing, or a smaller batch, would probably be faster.";
  }
  return "The bus sets the pace. More work in each step would hide that, as from a larger batch "
         "or from gradient accumulation.";
}

std::string OffloadReport::warning(const std::string& device) const {
  std::string kinds;
  for (const auto& [size, kind] : {std::pair{weights, "weights"},
                                   {state, "optimizer state"},
                                   {activations, "saved activations"},
                                   {other, "other tensors"}}) {
    if (size > 0) kinds += (kinds.empty() ? " for " : " and ") + format_size(size) + " of " + kind;
  }
  const bool uses_host = !kinds.empty() || dropped == 0;
  std::string text = "This job did not fit on " + device + ", so torch_pool";
  if (dropped > 0)
    text += " dropped " + format_size(dropped) + " of tensors that it can make again";
  if (uses_host) text += (dropped > 0 ? ", and used host memory" : " used host memory") + kinds;
  text += time > Seconds::zero() ? ". Its last step took " + in_milliseconds(time) + "." : ".";
  if (recomputed > 0) {
    text += " It recomputed " + format_size(recomputed) + " in " +
            in_milliseconds(time_recomputing) + ".";
  }
  if (uses_host) {
    text += " It fetched " + format_size(fetched) + ", sent " + format_size(sent) +
            ", and waited " + in_milliseconds(waiting) + " for that.";
  }
  if (in_place > 0) {
    text += " Operators used " + format_size(in_place) + " in place on the host and took " +
            in_milliseconds(time_in_place) + ", above all " + std::string(busiest) + " with " +
            format_size(busiest_bytes) + ".";
  }
  if (spilled > 0) text += " " + format_size(spilled) + " of new tensors spilled.";
  if (!remedy().empty()) text.append(" ").append(remedy());
  return text + " torch_pool.summary() has the current figures.";
}

void Meter::count_in_place(std::string_view name, Bytes size) {
  step_.in_place += size;
  const Bytes total = by_operator_[name] += size;
  if (total <= step_.busiest_bytes) return;
  step_.busiest = name;
  step_.busiest_bytes = total;
}

std::unique_ptr<Event> Meter::start(Stream stream) {
  std::unique_ptr<Event> event;
  driver_.attempt([&] {
    if (spans_.size() >= kMeter.most_spans) read_spans();
    if (spans_.size() >= kMeter.most_spans) return;
    event = std::make_unique<Event>(driver_, driver_.record_timed_event(stream));
  });
  return event;
}

void Meter::stop(std::unique_ptr<Event> start, Stream stream, Cost cost) {
  if (!start) return;
  driver_.attempt([&] {
    auto end = std::make_unique<Event>(driver_, driver_.record_timed_event(stream));
    spans_.push_back({std::move(start), std::move(end), cost});
    has_spans_ = true;
  });
}

void Meter::read_spans() {
  for (; !spans_.empty() && spans_.front().end->has_passed(); spans_.pop_front()) {
    const Span& span = spans_.front();
    adding_.at(static_cast<std::size_t>(span.cost)) +=
        Seconds(driver_.seconds_between(span.start->handle(), span.end->handle()));
    if (span.ends_step) finished_ = std::exchange(adding_, {});
  }
}

OffloadReport Meter::close_step() {
  const Instant now = Instant::clock::now();
  if (const std::optional<Instant> began = std::exchange(began_, now)) step_.time = now - *began;
  const OffloadReport ended = last_.emplace(std::exchange(step_, {}));
  by_operator_.clear();
  if (spans_.empty()) {
    finished_ = std::exchange(adding_, {});
  } else if (std::exchange(has_spans_, false)) {
    spans_.back().ends_step = true;
  }
  driver_.attempt([&] { read_spans(); });
  return ended;
}

OffloadReport Meter::report() {
  driver_.attempt([&] { read_spans(); });
  OffloadReport report = last_.value_or(step_);
  const auto [waiting, in_place] = last_ ? finished_ : adding_;
  report.waiting += waiting;
  report.time_in_place = in_place;
  return report;
}

void Meter::reset() {
  step_ = {};
  last_.reset();
  began_.reset();
  by_operator_.clear();
  spans_.clear();
  has_spans_ = false;
  adding_ = finished_ = {};
}

}  // namespace torch_pool
