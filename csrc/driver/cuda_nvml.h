#pragma once

#include <optional>
#include <string>

#include "base/units.h"

namespace torch_pool {

/// What NVML says this process has on the GPU at a PCI address. Empty without NVML, and in a
/// container whose process numbers differ from the host's.
std::optional<Bytes> nvml_process_memory(const std::string& bus_id);
/// What is free on that GPU. Empty without NVML.
std::optional<Bytes> nvml_free_memory(const std::string& bus_id);

}  // namespace torch_pool
