#pragma once

#include "debug/races.h"
#include "driver/red_zone_calls.h"

namespace torch_pool {

/// What each of `RedZones::notes` is. Each points to a `Site`, and only the first is never null.
enum ZoneNote : std::uint8_t { kAllocatedAt, kWrittenAt, kTakenAt };

[[nodiscard]] inline const Site* site_in(const RedZones& zones, ZoneNote note) {
  return static_cast<const Site*>(zones.notes.at(note));
}

/// The messages of the errors.
[[nodiscard]] std::string describe(const Damage& damage);
[[nodiscard]] std::string describe(const Race& race);

}  // namespace torch_pool
