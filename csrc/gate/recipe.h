#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "offload/call.h"

namespace torch_pool {

/// Whether the operator is known to give the same bits each time, and to do nothing else.
[[nodiscard]] bool is_repeatable(const c10::OperatorHandle& op);

/// A call of such an operator, as it came to the gate.
struct Arguments {
  c10::OperatorHandle op;
  c10::DispatchKeySet keys;
  c10::Stack values;
};

/// The operator has just run, and has left `results`. This queues a copy of each small tensor, so
/// that no later write can matter. Null if the call cannot run again.
[[nodiscard]] std::unique_ptr<Recipe> make_recipe(Arguments arguments, const Call& call,
                                                  c10::ArrayRef<c10::IValue> results);

}  // namespace torch_pool
