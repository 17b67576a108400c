#pragma once

#include <string>

#include "base/units.h"

namespace torch_pool {

/// All that a receiver needs to map a shared block. It lives only as long as the sender does.
struct ShareHandle {
  int device = 0;
  Address block{};  ///< In the sender.
  std::uint64_t serial = 0;
  Bytes size = 0;  ///< Of the memory to map.
  bool is_segment = false;
  std::string location;  ///< The sender's socket, or the driver's token for a plain segment.

  [[nodiscard]] std::string encode() const;
  [[nodiscard]] static bool is_from_torch_pool(const std::string& bytes);
  /// Throws `Error` for the handle of another allocator or release.
  [[nodiscard]] static ShareHandle decode(const std::string& bytes);
};

}  // namespace torch_pool
