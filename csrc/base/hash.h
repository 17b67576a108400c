#pragma once

#include <cstdint>

namespace torch_pool {

/// Multiplies by the golden ratio of 2^64. The high bits of the results are spread evenly, however
/// alike the numbers are.
constexpr std::uint64_t scattered(std::uint64_t number) { return number * 0x9E3779B97F4A7C15U; }

}  // namespace torch_pool
