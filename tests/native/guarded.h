#pragma once

#include "memory/memory_manager.h"
#include "rig.h"

namespace torch_pool::testing {

/// A guard on a simulated device of 1 GiB whose streams lag.
struct Guarded {
  explicit Guarded(const Settings& settings = {}, Guard::Surroundings surroundings = {})
      : guard(std::make_shared<Guard>(device, settings, std::move(surroundings))) {
    device->set_lagging(true);
  }

  std::shared_ptr<SimDriver> device = std::make_shared<SimDriver>(device_of(kGiB));
  std::shared_ptr<Guard> guard;
  MemoryManager memory{guard};
};

template <typename Condition>
bool soon(const Condition& holds) {
  const Runtime runtime;
  for (Deadline deadline(runtime, Seconds(60)); !holds();) {
    if (!deadline.wait()) return false;
  }
  return true;
}

}  // namespace torch_pool::testing
