#include "guard/configurator.h"

namespace torch_pool {
namespace {

/// Tries the change on a value that no user can give, to see whether it names `reserve`.
bool sets_reserve(const Configurator::Change& change) {
  const Quantity untouched{kUnlimited, -1};
  Settings settings{.reserve = untouched};
  change(settings);
  return settings.reserve != untouched;
}

}  // namespace

/// The thread before it may wait a long time for memory, and need the GIL meanwhile.
std::unique_lock<std::recursive_mutex> Configurator::lock_patiently() {
  std::unique_lock lock(mutex_, std::defer_lock);
  while (!lock.try_lock()) runtime_.pause(Seconds(0.001));
  return lock;
}

void Configurator::configure(const Change& change, Stream stream, Scope scope) {
  const auto lock = lock_patiently();
  const bool names_reserve = sets_reserve(change);
  const bool is_chosen = is_chosen_ || (names_reserve && scope == Scope::device);
  if (names_reserve && is_used_ && (is_chosen || first_used_->load() == this)) {
    change_with_reservation(change, stream);
    is_applied_ = true;
  } else {
    pool_.configure(change, {stream});
  }
  is_chosen_ = is_chosen;
}

void Configurator::prepare() {
  const auto lock = lock_patiently();
  is_used_ = true;
  const Configurator* first = nullptr;
  first_used_->compare_exchange_strong(first, this);
  if (is_applied_ || (!is_chosen_ && first_used_->load() != this)) return;
  is_applied_ = true;
  try {
    if (pool_.settings().reserve) change_with_reservation([](Settings& /*same*/) {}, Stream{});
  } catch (...) {
    is_applied_ = false;
    throw;
  }
}

void Configurator::change_with_reservation(const Change& change, Stream stream) {
  constexpr Reservations::Id kId = Reservations::kOfSettings;
  const Settings before = pool_.settings();
  Settings after = before;
  change(after);
  const Bytes wanted = after.reserve.value_or(Quantity{}).of(pool_.driver().traits().capacity);
  const Bytes held = reservations_.size_of(kId);
  if (wanted <= held) {
    reservations_.shrink(kId, held - wanted, stream,
                         [&](Bytes size) { pool_.configure(change, {stream}, size); });
    return;
  }
  pool_.configure(change, {stream});
  try {
    const Seconds timeout(after.on_oom == OomPolicy::wait_and_retry ? after.oom_timeout : 0);
    reservations_.grow(kId, wanted - held, timeout, stream);
  } catch (...) {
    pool_.configure([&](Settings& settings) { settings = before; }, {stream});
    throw;
  }
}

}  // namespace torch_pool
