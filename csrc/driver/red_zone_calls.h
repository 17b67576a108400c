#pragma once

#include <array>
#include <optional>
#include <span>

#include "driver/device.h"

namespace torch_pool {

/// Every byte of memory that holds no value. It is NaN as a float of any width, and -1 as an
/// integer.
inline constexpr std::uint8_t kPoison = 0xFF;

/// A tensor, and the bytes on each side of it that no kernel should write.
struct RedZones {
  Range block;   ///< The tensor with both zones. It starts and ends at multiples of eight.
  Range tensor;  ///< It starts at a multiple of eight.
  std::uint64_t pattern = 0;           ///< The same byte, eight times.
  std::array<const void*, 3> notes{};  ///< The caller's. They come back with any damage.
};

struct Damage {
  RedZones zones;
  Address address{};  ///< The lowest byte that had changed.
};

/// Queued work for the debugging allocator. A capture may record it. The streams are lasting ones.
class RedZoneCalls : public virtual Device {
 public:
  /// Fills the zones with their pattern, and the tensor with poison.
  virtual void paint(Stream stream, const RedZones& zones) = 0;
  /// Reports the zones that have changed, and paints those again.
  virtual void check_zones(Stream stream, std::span<const RedZones> all) = 0;
  /// The first report since the last call, whose later ones are dropped. It never waits.
  [[nodiscard]] virtual std::optional<Damage> take_damage() = 0;
};

}  // namespace torch_pool
