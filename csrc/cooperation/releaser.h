#pragma once

#include "base/ticker.h"
#include "cooperation/job_state.h"

namespace torch_pool {

/// Gives memory up for the neighbours, and brings live memory back afterwards. Safe from any
/// thread.
///
/// Releasing waits for the device, so it has a thread of its own. That thread never needs the GIL.
class Releaser {
 public:
  Releaser(Pool& pool, JobState& state, const Runtime& runtime)
      : pool_(pool), state_(state), runtime_(runtime) {}

  /// Starts on what `demands` asks of the job whose status is `self`.
  void respond(const JobStatus& self, const Demands& demands);
  /// The same for `torch-pool trim`.
  void trim();
  /// For a thread that is in line, and so touches no memory itself. It moves live memory to the
  /// host until the job holds only `keep`, unless another thread may be using it.
  void evict_while_waiting(Bytes keep, const Caller& caller);
  /// Brings back what there is room for. False if another thread may be using it.
  bool bring_back(const Caller& caller);
  /// As `JobState::admit`, for the job whose status was `self`. False while its live memory is
  /// leaving.
  [[nodiscard]] bool admit(const JobStatus& self);
  /// Waits until no live memory is moving, and opens a `turn()` scope.
  void enter_scope();
  void stop() { ticker_.stop(); }

 private:
  void release_as_asked();
  void evict(Bytes keep, const Caller& caller);
  /// False, without running `step`, if something may touch the job's memory.
  bool while_untouched(const std::function<void()>& step);

  Pool& pool_;
  JobState& state_;
  const Runtime& runtime_;
  std::mutex moving_;  ///< Held while memory is given up or brought back.
  std::atomic<bool> wants_trim_{false};
  Ticker ticker_{[this] {
    release_as_asked();
    return std::nullopt;
  }};
};

}  // namespace torch_pool
