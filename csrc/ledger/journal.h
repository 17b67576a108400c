#pragma once

#include "base/units.h"

namespace torch_pool {

/// Hears of every block that a pool hands out or takes back. It is called under the pool's lock.
class Journal {
 public:
  virtual ~Journal() = default;

  virtual void allocated(Address address, Bytes requested, Stream stream) noexcept = 0;
  virtual void used(Address address, Stream stream) noexcept = 0;
  virtual void freed(Address address) noexcept = 0;
  virtual void step_ended() noexcept = 0;
  virtual void cache_emptied() noexcept = 0;
};

}  // namespace torch_pool
