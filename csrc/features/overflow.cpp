#include "features/overflow.h"

namespace torch_pool {
namespace {

/// A 128th of the room stays free, beside what is known to be stranded.
constexpr Bytes kRoomPerMargin = 128;
constexpr Bytes kRoomPerMostStranded = 8;
constexpr std::size_t kMostStepsRemembered = 256;

}  // namespace

std::int64_t Overflow::note(const Aside& aside) {
  const Arena::Lock lock = arena_.lock();
  sample();
  aside_ = aside;
  return static_cast<std::int64_t>(usable() + used_host_bytes()) -
         static_cast<std::int64_t>(live_bytes(arena_.ledger().live()));
}

Bytes Overflow::measure_room() {
  const Bytes device_free = pages_.driver.free_memory();
  const Arena::Lock lock = arena_.lock();
  const Budget& budget = pages_.budget;
  room_ =
      std::min(budget.limit(), surplus(arena_.ledger().held() + device_free, budget.headroom()));
  for (const Space& space : arena_.spaces().all()) {
    if (space.is_retained() && space.is_present()) room_ = surplus(room_, space.free_bytes());
  }
  return usable();
}

Bytes Overflow::take_rise() {
  const Arena::Lock lock = arena_.lock();
  sample();
  const Step ended = std::exchange(stretch_, {need_at(arena_.ledger().live())});
  return surplus(ended.need, ended.start);
}

Overflow::Excess Overflow::close_step() {
  measure_room();
  const Arena::Lock lock = arena_.lock();
  sample();
  const Bytes now = need_at(arena_.ledger().live());
  earlier_.push_back(std::exchange(step_, {now}));
  if (earlier_.size() > remembered_) earlier_.erase(earlier_.begin());
  Step next{now, now, surplus(now, aside_.away + aside_.sendable)};
  for (const Step& step : earlier_) {
    // What has been freed for good since then will not be there at the next peak.
    const Bytes freed = surplus(step.start, now);
    next.need = std::max(next.need, surplus(step.need, freed));
    next.floor = std::max(next.floor, surplus(step.floor, freed));
  }
  return {surplus(next.need, usable()), surplus(next.floor, usable())};
}

void Overflow::start_again() {
  measure_room();
  const Arena::Lock lock = arena_.lock();
  sample();
  step_ = stretch_ = {need_at(arena_.ledger().live())};
  earlier_.clear();
}

Bytes Overflow::note_shortage(Bytes requested) {
  measure_room();
  const Arena::Lock lock = arena_.lock();
  const Bytes wanted = surplus(live_bytes(arena_.ledger().live()), used_host_bytes()) + requested;
  stranded_ = std::max(stranded_, surplus(room_, wanted));
  return std::max(surplus(wanted, usable()), pages_.driver.traits().granularity);
}

void Overflow::note_relapse() {
  const Arena::Lock lock = arena_.lock();
  remembered_ = std::min(4 * remembered_, kMostStepsRemembered);
}

Bytes Overflow::need() {
  const Arena::Lock lock = arena_.lock();
  return need_at(arena_.ledger().live());
}

Bytes Overflow::on_host() {
  const Arena::Lock lock = arena_.lock();
  return used_host_bytes();
}

void Overflow::sample() {
  const Bytes need = need_at(arena_.ledger().take_recent_peak(Ledger::Reader::offloading));
  stretch_.need = std::max(stretch_.need, need);
  step_.need = std::max(step_.need, need);
  step_.floor = std::max(step_.floor, surplus(need, aside_.away + aside_.sendable));
}

Bytes Overflow::need_at(Bytes live) const {
  return surplus(live_bytes(live) + aside_.away, aside_.optional);
}

/// Without those that are paused.
Bytes Overflow::live_bytes(Bytes counted) const {
  return surplus(counted, arena_.ledger().stats().paused_bytes.current);
}

Bytes Overflow::used_host_bytes() {
  spiller_.sample();
  const DemotedPages& demoted = arena_.demoted();
  return arena_.ledger().stats().spilled_bytes.current + demoted.bytes() - demoted.unused_bytes();
}

Bytes Overflow::usable() const {
  return room_ - (room_ / kRoomPerMargin) - std::min(stranded_, room_ / kRoomPerMostStranded);
}

}  // namespace torch_pool
