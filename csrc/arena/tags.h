#pragma once

#include <string>

#include "base/errors.h"

namespace torch_pool {

/// Names a region. Equal names have one tag, which lives as long as the process. Null is no region.
using Tag = const std::string*;

[[nodiscard]] Tag make_tag(const std::string& name);
/// Throws `PauseError`, with the names that exist, unless `make_tag` has seen this one.
[[nodiscard]] Tag find_tag(const std::string& name);

}  // namespace torch_pool
