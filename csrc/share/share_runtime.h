#pragma once

#include <functional>
#include <string>
#include <vector>

namespace torch_pool {

/// What sharing needs from the language that it runs in.
struct ShareRuntime {
  /// The command line of `torch_pool/_core/keeper.py`.
  std::vector<std::string> keeper_command;
  /// Runs a step that waits for another process, and lets the language's other threads run
  /// meanwhile. Those may want any lock, so the step takes its locks and gives them back itself.
  std::function<void(const std::function<void()>&)> run_wait =
      [](const std::function<void()>& step) { step(); };
};

}  // namespace torch_pool
