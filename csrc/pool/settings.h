#pragma once

#include <optional>

#include "base/units.h"

namespace torch_pool {

/// A size in bytes, or as a share of whichever device it is applied to.
struct Quantity {
  Bytes bytes = 0;
  double share = 0;

  [[nodiscard]] Bytes of(Bytes capacity) const {
    return bytes + static_cast<Bytes>(share * static_cast<double>(capacity));
  }
};

/// `torch_pool/_settings.py` explains and validates these. Any may change while a pool is in use.
struct Settings {
  std::optional<Bytes> page_size{};
  double slack = 0.005;
  std::optional<Quantity> max_pending{};
  bool fences = true;
  bool virtual_memory = true;
};

}  // namespace torch_pool
