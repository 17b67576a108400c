#pragma once

#include "base/ticker.h"
#include "cooperation/job_state.h"

namespace torch_pool {

/// Gives memory up for the neighbours, and brings live memory back afterwards. Safe from any
/// thread.
///
/// Releasing waits for the device, so it has a thread of its own. That thread needs the GIL only
/// for live memory.
class Releaser {
 public:
  /// Runs a swap while nothing can touch the job's memory. False if that cannot be made sure of.
  using Hold = std::function<bool(const std::function<void()>&)>;

  Releaser(Pool& pool, JobState& state, UseWatch& watch, const Runtime& runtime, Hold hold)
      : pool_(pool), state_(state), watch_(watch), runtime_(runtime), hold_(std::move(hold)) {}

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
  void stop();

 private:
  void release_as_asked();
  void evict_if_parked(Bytes keep);
  /// Does what takes long and needs no hold. False if another thread stays busy.
  [[nodiscard]] bool prepare_to_evict(Bytes keep);
  void evict(Bytes keep, const Caller& caller);
  [[nodiscard]] Demotion::Sort coldest_first() const;

  Pool& pool_;
  JobState& state_;
  UseWatch& watch_;
  const Runtime& runtime_;
  Hold hold_;
  std::atomic<Instant> last_asked_{};  ///< For live memory.
  std::mutex moving_;                  ///< Held while memory is given up or brought back.
  std::atomic<bool> wants_trim_{false};
  Ticker ticker_{[this] {
    release_as_asked();
    return std::nullopt;
  }};
};

}  // namespace torch_pool
