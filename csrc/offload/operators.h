#pragma once

#include <span>

#include "offload/demotion_plan.h"

namespace torch_pool {

/// Sees to it that each use of a tensor finds the right bytes, and learns from it. Not thread-safe.
class Operators {
 public:
  Operators(Pool& pool, Forecast& forecast, Inventory& inventory, Mover& mover,
            Scheduler& scheduler, DemotionPlan& plan, Meter& meter)
      : pool_(pool),
        forecast_(forecast),
        inventory_(inventory),
        mover_(mover),
        scheduler_(scheduler),
        plan_(plan),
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
  /// Gives one that is away a block again, if there is room or `may_spill`.
  void bring_back(Tracked& tensor, bool may_spill);

 private:
  void find(Operand& operand, Gate& gate);
  void advance(Forecast::Event event);
  [[nodiscard]] static bool wants_copy(const Call& call, const Operand& operand);
  void learn(const Call& call, std::size_t index);
  void prepare(Call& call, Operand& operand, bool may_copy);
  [[nodiscard]] bool fetch_now(Tracked& tensor, Part part, Stream stream);
  void adopt(Call& call, Operand& result, Gate& gate);

  Pool& pool_;
  Forecast& forecast_;
  Inventory& inventory_;
  Mover& mover_;
  Scheduler& scheduler_;
  DemotionPlan& plan_;
  Meter& meter_;
};

}  // namespace torch_pool
