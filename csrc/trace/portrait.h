#pragma once

#include <vector>

#include "arena/snapshot.h"

namespace torch_pool {

/// What a plot of a replay shows. Its size is bounded, however long the trace.
struct Portrait {
  /// The most of each kind, over the events up to `event` since the sample before.
  struct Sample {
    std::size_t event = 0;
    Bytes live = 0;
    Bytes held = 0;
    Bytes on_host = 0;
  };

  std::vector<Sample> samples;
  std::vector<std::size_t> steps;  ///< The events that end one, at most one for each sample.
  std::size_t peak_event = 0;      ///< Where the most was live.
  std::vector<SegmentView> at_peak;
  Bytes cap = 0;  ///< The device's size, or the budget if that is less.
  Bytes failed_request = 0;
};

}  // namespace torch_pool
