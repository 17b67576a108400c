#pragma once

#include "offload/replayer.h"

namespace torch_pool {

/// Sees to it that each use of a tensor finds the right bytes, and learns from it. Not thread-safe.
class Operators {
 public:
  Operators(Pool& pool, Forecast& forecast, Inventory& inventory, Mover& mover, Dropper& dropper,
            Scheduler& scheduler, DemotionPlan& plan, Tape& tape, Costs& costs, Meter& meter)
      : pool_(pool),
        forecast_(forecast),
        inventory_(inventory),
        mover_(mover),
        dropper_(dropper),
        scheduler_(scheduler),
        plan_(plan),
        tape_(tape),
        costs_(costs),
        meter_(meter) {}

  /// `end` must follow, even if this throws.
  void begin(Call& call, Gate& gate);
  void end(Call& call, std::span<Operand> results, Gate& gate);
  void note_allocation(Range block);
  void note_free(Tracked& tensor);

  /// From now on its address may be used unseen, on any stream.
  void expose(Tracked& tensor);
  /// The same, if its present address may be known already.
  void note_exposed(Tracked& tensor);
  /// Gives one that is away or dropped a block again, if there is room.
  void bring_back(Tracked& tensor);
  /// Does nothing unless it is dropped. It may throw, as for lack of memory.
  void remake(Tracked& tensor);
  [[nodiscard]] bool is_replaying() const { return replayer_.is_running(); }
  /// See `Replayer::release_finished`.
  bool shorten_replay() { return replayer_.release_finished(); }
  /// A dropped tensor has no memory, so no free tells of its end.
  void forget_dead();

 private:
  void find(Operand& operand, Gate& gate);
  void advance(Forecast::Event event);
  /// Whether the call's work can be put in order with copies and replays.
  [[nodiscard]] bool can_order(const Call& call);
  void learn(const Call& call, std::size_t index);
  void note_value(Operand& operand);
  /// Makes what is missing, while the tensor still has the bytes for that. With no stream, the
  /// write may come on any.
  void before_write(Tracked& tensor, std::optional<Stream> stream);
  bool adopt(Call& call, Operand& result, Gate& gate);

  Pool& pool_;
  Forecast& forecast_;
  Inventory& inventory_;
  Mover& mover_;
  Dropper& dropper_;
  Scheduler& scheduler_;
  DemotionPlan& plan_;
  Tape& tape_;
  Costs& costs_;
  Meter& meter_;
  Access access_{pool_, forecast_, inventory_, mover_, scheduler_, plan_, meter_};
  Replayer replayer_{pool_,      forecast_, inventory_, mover_, dropper_,
                     scheduler_, access_,   costs_,     meter_};
};

}  // namespace torch_pool
