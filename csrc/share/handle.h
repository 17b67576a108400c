#pragma once

#include <string>
#include <vector>

#include "pages/page.h"

namespace torch_pool {

/// All that a receiver needs to map a shared block. It lives only as long as the sender does.
struct ShareHandle {
  Address block{};  ///< In the sender.
  std::uint64_t serial = 0;
  std::vector<SharedPage> pages;  ///< Those under the block, in a row. None for a plain segment.
  std::string location;           ///< The keeper's socket, or the driver's token for the segment.

  [[nodiscard]] std::string encode() const;
  [[nodiscard]] static bool is_from_torch_pool(const std::string& bytes);
  /// Throws `Error` for the handle of another allocator or release.
  [[nodiscard]] static ShareHandle decode(const std::string& bytes);
};

}  // namespace torch_pool
