#include "offload/costs.h"

#include <bit>

namespace torch_pool {
namespace {

struct CostsTuning {
  /// The fastest of so many calls is seldom one that waited for the host.
  int samples = 4;
  /// These are bytes a second, until something has been measured.
  double guess_for_kernels = 1e12, guess_for_bus = 25e9;
  /// No operator is launched faster.
  Seconds launch{4e-6};
};
constexpr CostsTuning kCosts;

/// Sizes within half an octave are alike, so that batches of many lengths share their samples.
std::uint64_t grade_of(Bytes size) {
  const Bytes pages = size / (64 * kKiB);
  return std::bit_width(pages * pages);
}

}  // namespace

void Costs::begin(Call& call) {
  call.work.kind = call.action;
  for (const Operand& operand : call.operands) {
    call.work.kind = Forecast::combine(call.work.kind, grade_of(operand.part.size));
    if (operand.is_in_list) break;
  }
  call.work.kind = Forecast::combine(call.work.kind, grade_of(call.all_bytes));
  if (call.host_bytes > 0 || !wants_sample(call.work.kind)) return;
  open_ = {call.work, call.stream, stamp(call.stream)};
  opener_ = std::this_thread::get_id();
}

void Costs::restart() {
  if (!open_ || opener_ != std::this_thread::get_id()) return;
  Sample& sample = *open_;
  sample.start = stamp(sample.stream);
}

void Costs::end(Call& call, Bytes made) {
  call.work.size = call.all_bytes + made;
  if (open_ && opener_ == std::this_thread::get_id()) {
    const bool is_fair = call.host_bytes == 0 && open_->work.kind == call.work.kind;
    open_->work = call.work;
    if (is_fair) finish(*std::move(open_));
    open_.reset();
  }
  const Seconds time = of(call.work);
  now_ += time;
  longest_.front() = std::max(longest_.front(), time);
}

Seconds Costs::send(Bytes size, Stream stream, const std::function<void()>& copy) {
  Sample sample{{kBus, size}, stream, wants_sample(kBus) ? stamp(stream) : nullptr};
  copy();
  finish(std::move(sample));
  return bus_free_ = std::max(bus_free_, now_) + over_bus(size);
}

Seconds Costs::of(Workload work) const {
  const auto found = rates_.find(work.kind);
  const bool is_known = found != rates_.end() && found->second.seconds_per_byte > 0;
  const double guess = work.kind == kBus ? kCosts.guess_for_bus : kCosts.guess_for_kernels;
  const double rate = is_known ? found->second.seconds_per_byte : 1 / guess;
  return std::max(kCosts.launch, Seconds(rate * static_cast<double>(work.size)));
}

void Costs::close_step() {
  longest_ = {Seconds{}, longest_.front()};
  read_samples();
}

bool Costs::wants_sample(Forecast::Key kind) {
  read_samples();
  return rates_[kind].samples < kCosts.samples;
}

std::unique_ptr<Event> Costs::stamp(Stream stream) {
  std::unique_ptr<Event> event;
  driver_.attempt(
      [&] { event = std::make_unique<Event>(driver_, driver_.record_timed_event(stream)); });
  return event;
}

void Costs::finish(Sample sample) {
  if (sample.start) sample.end = stamp(sample.stream);
  if (!sample.end) return;
  ++rates_[sample.work.kind].samples;
  queued_.push_back(std::move(sample));
}

void Costs::read_samples() {
  if (queued_.empty()) return;
  driver_.attempt([&] {
    for (; !queued_.empty() && queued_.front().end->has_passed(); queued_.pop_front()) {
      const Sample& sample = queued_.front();
      const double rate = driver_.seconds_between(sample.start->handle(), sample.end->handle()) /
                          static_cast<double>(sample.work.size);
      double& known = rates_[sample.work.kind].seconds_per_byte;
      known = known > 0 ? std::min(known, rate) : rate;
    }
  });
}

}  // namespace torch_pool
