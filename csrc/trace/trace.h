#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "base/units.h"

namespace torch_pool {

inline constexpr Bytes kLargestTrace = kGiB;
inline constexpr Bytes kLongestLine = kMiB;
inline constexpr std::size_t kMostStreams = 1024;

/// The first line of a recording. Only such a file may end in the middle of a line.
inline constexpr std::string_view kRecordingHeader = "# torch_pool trace, version 2, recorded";
/// In the order of `TraceEvent::Kind`.
inline constexpr std::string_view kEventLetters = "afuse";

struct TraceEvent {
  enum class Kind : std::uint8_t { allocate, free, use, step, empty_cache };

  Kind kind = Kind::step;
  std::uint32_t stream = 0;    ///< An index below `Trace::streams`. Zero is the default stream.
  std::size_t allocation = 0;  ///< Numbered from zero, in order of appearance.
  Bytes size = 0;              ///< Of that allocation.
};

/// The allocations of one run. Every free and use refers to an allocation that is live by then.
struct Trace {
  std::vector<TraceEvent> events;
  std::size_t allocations = 0;
  std::uint32_t streams = 1;
  Bytes peak_live = 0;
  bool is_cut = false;  ///< A recording that stops before its job did.
};

/// Reads the format of `docs/replay.md`. Throws `Error`, with the line's number and the cause.
Trace parse_trace(std::string_view text);

}  // namespace torch_pool
