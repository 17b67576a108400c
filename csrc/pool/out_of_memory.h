#pragma once

#include "base/errors.h"
#include "base/units.h"

namespace torch_pool {

/// Where a device's memory was when a request could not be met.
struct Shortage {
  int device = 0;
  Bytes requested = 0;
  Bytes capacity = 0;
  Bytes device_free = 0;
  Bytes limit = kUnlimited;
  Bytes held = 0;
  Bytes live = 0;
  Bytes pending = 0;
  Bytes private_free = 0;  ///< Free, but kept for graphs and other private pools.
  bool lacks_addresses = false;
  bool capturing = false;
};

/// Its message opens with PyTorch's own words, which accelerate and Lightning match.
class OutOfMemory : public Error {
 public:
  explicit OutOfMemory(const Shortage& shortage);

  [[nodiscard]] const Shortage& shortage() const { return shortage_; }

 private:
  Shortage shortage_;
};

}  // namespace torch_pool
