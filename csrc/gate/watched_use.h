#pragma once

#include "gate/passage.h"

namespace torch_pool {

/// One use of tensors, as the devices whose `UseWatch` is on hear of it.
class WatchedUse {
 public:
  void add(const c10::IValue& argument);

  /// Waits for the job's turn if its memory has left, and throws if a tensor has none behind it.
  /// With `enters`, the thread is then inside the turnstile for as long as this lives.
  void begin(bool enters);

  /// The same for the replay of a graph, which may use any tensor. `pool` names the graph's own.
  static void before_replay(const std::function<PoolId()>& pool);

 private:
  c10::SmallVector<std::pair<DeviceGate*, Address>, 4> blocks_;
  std::optional<turnstile::Inside> inside_;
};

}  // namespace torch_pool
