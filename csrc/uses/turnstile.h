#pragma once

#include <functional>

#include "base/runtime.h"

namespace torch_pool {
class Pool;
}

/// Counts the threads of this process that are inside an operator, so that one thread can keep all
/// others out while it swaps pages.
namespace torch_pool::turnstile {

/// The calling thread is inside an operator for as long as this lives. It waits to get in.
class Inside {
 public:
  explicit Inside(const Runtime& runtime);
  Inside(const Inside&) = delete;
  Inside& operator=(const Inside&) = delete;
  ~Inside();
};

/// Runs a wait during which the calling thread launches nothing, and so does not count as inside.
/// The language's other threads run meanwhile.
void stand_aside(const Runtime& runtime, const std::function<void()>& wait);

/// Runs `step` while no other thread is inside an operator, those of the language sleep, and the
/// device has finished their work. False, without running it, if some thread does not come out.
/// `insists` is `while_others_sleep`'s.
[[nodiscard]] bool alone(const Runtime& runtime, Pool& pool, const std::function<void()>& step,
                         bool insists = false);

}  // namespace torch_pool::turnstile
