#pragma once

#include "offload/demotion_plan.h"

namespace torch_pool {

/// Gets the bytes of an operand to where a kernel can use them, fast if there is room. It is not
/// for dropped tensors. Not thread-safe.
class Access {
 public:
  Access(Pool& pool, const Forecast& forecast, Inventory& inventory, Mover& mover,
         Scheduler& scheduler, DemotionPlan& plan, Meter& meter)
      : pool_(pool),
        forecast_(forecast),
        inventory_(inventory),
        mover_(mover),
        scheduler_(scheduler),
        plan_(plan),
        meter_(meter) {}

  /// Whether the use would be much slower on the host than a copy is.
  [[nodiscard]] static bool wants_copy(const Call& call, const Operand& operand);
  /// What a copy for it would cover.
  [[nodiscard]] static Part part_of(const Operand& operand);

  /// The call must be counted in the tensor's `calls`.
  void prepare(Call& call, Operand& operand, bool may_copy);
  /// The kernels are queued. It takes the operands out of the call.
  void finish(Call& call);
  /// Gives one that is away a block again, if there is room or `may_spill`.
  void bring_back(Tracked& tensor, bool may_spill);

 private:
  [[nodiscard]] bool fetch_now(Tracked& tensor, Part part, Stream stream);

  Pool& pool_;
  const Forecast& forecast_;
  Inventory& inventory_;
  Mover& mover_;
  Scheduler& scheduler_;
  DemotionPlan& plan_;
  Meter& meter_;
};

}  // namespace torch_pool
