#include "base/units.h"

#include <array>
#include <cinttypes>
#include <cstdio>

namespace torch_pool {
namespace {

std::string in_units(Bytes size, Bytes unit, const char* name) {
  std::array<char, 48> text{};
  std::snprintf(text.data(), text.size(), "%.2f %s",
                static_cast<double>(size) / static_cast<double>(unit), name);
  return text.data();
}

}  // namespace

std::string format_size(Bytes size) {
  if (size <= kKiB) return std::to_string(size) + " bytes";
  if (size <= kMiB) return in_units(size, kKiB, "KiB");
  if (size <= kGiB) return in_units(size, kMiB, "MiB");
  return in_units(size, kGiB, "GiB");
}

std::string format_address(Address address) {
  std::array<char, 24> text{};
  std::snprintf(text.data(), text.size(), "0x%" PRIxPTR, raw(address));
  return text.data();
}

}  // namespace torch_pool
