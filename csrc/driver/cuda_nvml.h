#pragma once

#include <optional>

#include "base/units.h"

namespace torch_pool {

/// What NVML says this process has on the GPU at a PCI address. Empty without NVML, and in a
/// container whose process numbers differ from the host's.
std::optional<Bytes> nvml_process_memory(const char* bus_id);

}  // namespace torch_pool
