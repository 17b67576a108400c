#include "host/overflow.h"

namespace torch_pool {
namespace {

struct OverflowTuning {
  /// A 128th of the room stays free, beside what is known to be stranded.
  Bytes room_per_margin = 128;
  /// One badly fragmented moment must not write off more than an eighth of the room.
  Bytes room_per_most_stranded = 8;
  /// Each relapse makes the pool remember four times as many steps, up to this many.
  std::size_t steps_remembered = 256;
};
constexpr OverflowTuning kOverflow;

Bytes without_paused(const ArenaLock& lock, Bytes live) {
  return surplus(live, lock->ledger().stats().paused_bytes.current);
}

}  // namespace

std::int64_t Overflow::note(const Aside& aside) {
  const ArenaLock lock = arena_.lock();
  State& state = sample(lock);
  state.aside = aside;
  return static_cast<std::int64_t>(state.usable() + used_host_bytes(lock)) -
         static_cast<std::int64_t>(without_paused(lock, lock->ledger().live()));
}

Bytes Overflow::measure_room() {
  const Bytes device_free = driver_.free_memory();
  const ArenaLock lock = arena_.lock();
  State& state = state_(lock);
  const Budget& budget = lock->budget();
  state.room =
      std::min(budget.limit(), surplus(lock->ledger().held() + device_free, budget.headroom()));
  for (const Space& space : lock->spaces().all()) {
    if (space.is_retained() && space.is_present())
      state.room = surplus(state.room, space.free_bytes());
  }
  return state.usable();
}

Bytes Overflow::take_rise() {
  const ArenaLock lock = arena_.lock();
  State& state = sample(lock);
  const Step ended = std::exchange(state.stretch, {need_now(lock)});
  return surplus(ended.need, ended.start);
}

Overflow::Excess Overflow::close_step() {
  measure_room();
  const ArenaLock lock = arena_.lock();
  State& state = sample(lock);
  const Bytes now = need_now(lock);
  state.earlier.push_back(std::exchange(state.step, {now}));
  if (state.earlier.size() > state.remembered) state.earlier.erase(state.earlier.begin());
  Step next{now, now, surplus(now, state.aside.away + state.aside.sendable)};
  for (const Step& step : state.earlier) {
    // What has been freed for good since then will not be there at the next peak.
    const Bytes freed = surplus(step.start, now);
    next.need = std::max(next.need, surplus(step.need, freed));
    next.floor = std::max(next.floor, surplus(step.floor, freed));
  }
  return {surplus(next.need, state.usable()), surplus(next.floor, state.usable())};
}

void Overflow::start_again() {
  measure_room();
  const ArenaLock lock = arena_.lock();
  State& state = sample(lock);
  state.step = state.stretch = {need_now(lock)};
  state.earlier.clear();
}

Bytes Overflow::note_shortage(Bytes requested) {
  measure_room();
  const ArenaLock lock = arena_.lock();
  State& state = state_(lock);
  const Bytes wanted =
      surplus(without_paused(lock, lock->ledger().live()), used_host_bytes(lock)) + requested;
  state.stranded = std::max(state.stranded, surplus(state.room, wanted));
  return std::max(surplus(wanted, state.usable()), driver_.traits().granularity);
}

void Overflow::note_relapse() {
  const ArenaLock lock = arena_.lock();
  State& state = state_(lock);
  state.remembered = std::min(4 * state.remembered, kOverflow.steps_remembered);
}

Overflow::State& Overflow::sample(const ArenaLock& lock) {
  State& state = state_(lock);
  const Bytes need = need_at(lock, lock->ledger().take_recent_peak(Ledger::Reader::offloading));
  state.stretch.need = std::max(state.stretch.need, need);
  state.step.need = std::max(state.step.need, need);
  state.step.floor =
      std::max(state.step.floor, surplus(need, state.aside.away + state.aside.sendable));
  return state;
}

Bytes Overflow::need_at(const ArenaLock& lock, Bytes live) {
  const State& state = state_(lock);
  return surplus(without_paused(lock, live) + state.aside.away, state.aside.optional);
}

Bytes Overflow::used_host_bytes(const ArenaLock& lock) {
  const DemotedPages& demoted = lock->demoted();
  return sample_spilled(lock) + demoted.bytes() - demoted.unused_bytes();
}

Bytes Overflow::State::usable() const {
  return room - (room / kOverflow.room_per_margin) -
         std::min(stranded, room / kOverflow.room_per_most_stranded);
}

}  // namespace torch_pool
