#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

namespace torch_pool {

using Bytes = std::size_t;

inline constexpr Bytes kKiB = Bytes{1} << 10U;
inline constexpr Bytes kMiB = Bytes{1} << 20U;
inline constexpr Bytes kGiB = Bytes{1} << 30U;
inline constexpr Bytes kTiB = Bytes{1} << 40U;
inline constexpr Bytes kUnlimited = ~Bytes{0};

/// An address on a device or on the host: CUDA gives both one space.
enum class Address : std::uintptr_t {};

/// A queue of device work. `Stream{}` is the default stream.
enum class Stream : std::uintptr_t {};

/// The serial number of a fence. Memory stamped with an epoch is idle once that fence has passed.
using Epoch = std::uint64_t;

constexpr std::uintptr_t raw(Address address) { return static_cast<std::uintptr_t>(address); }
constexpr std::uintptr_t raw(Stream stream) { return static_cast<std::uintptr_t>(stream); }

constexpr Address operator+(Address address, Bytes offset) {
  return Address{raw(address) + offset};
}
constexpr Bytes operator-(Address high, Address low) { return raw(high) - raw(low); }

/// Converts between the typed handles above and the pointers that CUDA and PyTorch use for them.
template <typename Pointer = void*, typename Handle>
Pointer to_pointer(Handle handle) {
  return reinterpret_cast<Pointer>(handle);  // NOLINT(performance-no-int-to-ptr)
}
template <typename Handle>
Handle from_pointer(const void* pointer) {
  return Handle{reinterpret_cast<std::uintptr_t>(pointer)};
}

/// Half-open run of addresses. Says nothing about what backs them.
struct Range {
  Address start{};
  Bytes size = 0;

  bool operator==(const Range&) const = default;
  [[nodiscard]] constexpr Address end() const { return start + size; }
  [[nodiscard]] constexpr bool contains(Range other) const {
    return start <= other.start && other.end() <= end();
  }
  [[nodiscard]] constexpr bool overlaps(Range other) const {
    return start < other.end() && other.start < end();
  }
  /// The part that lies in `other`, which must overlap it.
  [[nodiscard]] constexpr Range within(Range other) const {
    const Address first = std::max(start, other.start);
    return {first, std::min(end(), other.end()) - first};
  }
};

/// Appends a range that lies above the others, as part of the last one if the two adjoin.
inline void append_joined(std::vector<Range>& ranges, Range range) {
  if (ranges.empty() || ranges.back().end() != range.start) ranges.push_back({range.start, 0});
  ranges.back().size += range.size;
}

constexpr Bytes round_down(Bytes size, Bytes unit) { return size / unit * unit; }
constexpr Bytes round_up(Bytes size, Bytes unit) { return round_down(size + unit - 1, unit); }

/// `have - need`, or zero when there is too little.
constexpr Bytes surplus(Bytes have, Bytes need) { return have > need ? have - need : 0; }

/// Spelled as PyTorch spells sizes in its errors, such as "1.50 GiB".
std::string format_size(Bytes size);
std::string format_address(Address address);

}  // namespace torch_pool
