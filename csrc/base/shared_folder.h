#pragma once

#include <filesystem>

namespace torch_pool {

/// The folder in which this user's processes find each other. It is made if need be.
///
/// Throws `Error` unless it is a real folder that only this user can enter.
/// `torch_pool/_cli/statuses.py` looks in the same place.
[[nodiscard]] std::filesystem::path shared_folder();

}  // namespace torch_pool
