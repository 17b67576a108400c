#pragma once

#include "offload/access.h"

namespace torch_pool {

/// Makes dropped tensors again. Not thread-safe. See Note [The tape].
///
/// Its operators run under the offloader's lock, so the gate does not see them, and the forecast
/// is the same whatever was dropped.
class Replayer {
 public:
  Replayer(Pool& pool, const Forecast& forecast, Inventory& inventory, Mover& mover,
           Dropper& dropper, Scheduler& scheduler, Access& access, const Costs& costs, Meter& meter)
      : pool_(pool),
        forecast_(forecast),
        inventory_(inventory),
        mover_(mover),
        dropper_(dropper),
        scheduler_(scheduler),
        access_(access),
        costs_(costs),
        meter_(meter) {}

  /// Makes these, their dropped sources, and what else their operators make on the way. Each
  /// operator runs once. If it throws, each tensor is either whole or still dropped.
  void remake(const std::vector<Tracked*>& wanted);
  /// Whether the calling thread is in one of those operators.
  [[nodiscard]] bool is_running() const;
  /// For such an operator that finds no room. The tensors that no later one reads may be dropped
  /// again, so a replay of any length fits. False if there were none.
  bool release_finished();

 private:
  /// One call of `remake`.
  struct Replay {
    const std::vector<Tracked*>& wanted;
    std::vector<Tracked*> tensors = wanted;
    std::vector<Tracked*> sources{};
    std::vector<Tracked*> held{};  ///< Those of both that count as in use.
    std::vector<std::shared_ptr<TapeEntry>> entries{};
    std::unordered_map<const Value*, int> reads_left{};
    std::unordered_map<const Value*, OwnedBlock> temporaries{};
    Bytes taken = 0;
  };

  [[nodiscard]] static Replay plan(const std::vector<Tracked*>& wanted);
  [[nodiscard]] std::vector<OwnedBlock> run(const TapeEntry& entry, Replay& replay);
  void keep_results(const TapeEntry& entry, std::vector<OwnedBlock> results, Replay& replay);
  void hand_over(Tracked& tensor, OwnedBlock block);
  void release(const std::vector<Tracked*>& tensors);

  Pool& pool_;
  const Forecast& forecast_;
  Inventory& inventory_;
  Mover& mover_;
  Dropper& dropper_;
  Scheduler& scheduler_;
  Access& access_;
  const Costs& costs_;
  Meter& meter_;
  Replay* current_ = nullptr;  ///< While `is_running`.
};

}  // namespace torch_pool
