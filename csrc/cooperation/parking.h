#pragma once

#include <optional>

#include "cooperation/tuning.h"

namespace torch_pool {

/// Tells from a job's uses of the GPU and its `turn()` scopes whether it has stopped working. A
/// wrong answer costs only time, since a use of memory that has left waits for it. Not thread-safe.
class Parking {
 public:
  /// An operator, a replay or an allocation.
  void note_use(Instant now);
  void note_evicted(Instant now) { evicted_at_ = now; }

  void enter_scope() { ++open_scopes_; }
  /// True if that was the last one open.
  [[nodiscard]] bool leave_scope(Instant now);
  [[nodiscard]] bool is_in_scope() const { return open_scopes_ > 0; }
  [[nodiscard]] bool uses_scopes() const { return is_in_scope() || scope_ended_.has_value(); }

  /// The job has said that its work is over, and has done nothing since.
  [[nodiscard]] bool is_between_scopes() const {
    return !is_in_scope() && scope_ended_ && last_use_ <= *scope_ended_;
  }
  [[nodiscard]] bool is_quiet(Instant now) const {
    return !is_in_scope() && now - last_use_ >= patience_;
  }

 private:
  Instant last_use_{};
  std::optional<Instant> evicted_at_;  ///< If that was after the last use.
  Duration patience_ = kCooperation.quiet_parks;
  int open_scopes_ = 0;
  std::optional<Instant> scope_ended_;
};

}  // namespace torch_pool
