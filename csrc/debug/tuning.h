#pragma once

#include "base/units.h"

namespace torch_pool {

struct DebugTuning {
  /// A red zone is a share of its tensor, within these bounds. The least keeps the pool's
  /// alignment, and the most is a row of 1,024 floats.
  Bytes tensor_per_zone = 16, least_zone = 512, most_zone = 4 * kKiB;
  /// Zones are painted with these bytes in turn, so that a copy which overruns both of its tensors
  /// still changes one. As floats they are small, negative and finite. So adding to one or
  /// clamping it changes it, and a library that reads one and multiplies it by zero comes to no
  /// harm.
  std::uint8_t first_pattern = 0x91, patterns = 37;
  /// The quarantine takes this share of the bytes live, or a fixed size if that is more.
  Bytes live_per_quarantine = 8, least_quarantine = 8 * kMiB;
};
inline constexpr DebugTuning kDebug;

}  // namespace torch_pool
