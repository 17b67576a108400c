// The simulated device's kernels for the debugging allocator.

#include "sim/sim_driver.h"

namespace torch_pool {
namespace {

std::array<Range, 2> sides_of(const RedZones& zones) {
  return {{{zones.block.start, zones.tensor.start - zones.block.start},
           {zones.tensor.end(), zones.block.end() - zones.tensor.end()}}};
}

/// Paints a zone again. Returns the lowest byte that had changed.
std::optional<Address> repair(const SimMemory& memory, Range zone, std::uint8_t pattern) {
  std::vector<std::uint8_t> bytes(zone.size);
  memory.load(zone.start, bytes);
  const auto wrong = std::ranges::find_if(bytes, [&](auto byte) { return byte != pattern; });
  if (wrong == bytes.end()) return std::nullopt;
  memory.store(zone.start, std::vector(zone.size, pattern));
  return zone.start + static_cast<Bytes>(wrong - bytes.begin());
}

}  // namespace

void SimDriver::paint(Stream stream, const RedZones& zones) {
  fill(stream, zones.block, static_cast<std::uint8_t>(zones.pattern));
  fill(stream, zones.tensor, kPoison);
}

void SimDriver::check_zones(Stream stream, std::span<const RedZones> all) {
  for (const RedZones& zones : all) {
    launch(stream, zones.block, 0, [=, this](const SimMemory& memory) {
      for (const Range side : sides_of(zones)) {
        const auto address = repair(memory, side, static_cast<std::uint8_t>(zones.pattern));
        if (address && !damage_) damage_ = {zones, *address};
      }
    });
  }
}

std::optional<Damage> SimDriver::take_damage() {
  const Lock lock(machine_->mutex);
  return std::exchange(damage_, std::nullopt);
}

}  // namespace torch_pool
