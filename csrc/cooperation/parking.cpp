#include "cooperation/parking.h"

#include <algorithm>

namespace torch_pool {

void Parking::note_use(Instant now) {
  if (const std::optional<Instant> evicted = std::exchange(evicted_at_, std::nullopt)) {
    const Duration pause = now - last_use_;
    const bool had_only_paused =
        now - *evicted < kCooperation.held_up && pause < kCooperation.longest_stay;
    patience_ = std::clamp<Duration>(had_only_paused ? 2 * pause : patience_ * 3 / 4,
                                     kCooperation.quiet_parks, kCooperation.quiet_ends_turn);
  }
  last_use_ = now;
}

bool Parking::leave_scope(Instant now) {
  if (open_scopes_ == 0) return false;
  if (--open_scopes_ > 0) return false;
  scope_ended_ = now;
  return true;
}

}  // namespace torch_pool
