#pragma once

#include <vector>

#include "arena/snapshot.h"

namespace torch_pool {

/// What a plot of a replay shows. Its size is bounded, however long the trace.
struct Portrait {
  /// The most that was live and held, over the events up to `event` since the sample before.
  struct Sample {
    std::size_t event = 0;
    Bytes live = 0;
    Bytes held = 0;
  };

  std::vector<Sample> samples;
  std::vector<std::size_t> steps;  ///< The events that end one, at most one for each sample.
  std::size_t peak_event = 0;      ///< Where the most was live.
  std::vector<SegmentView> at_peak;
};

}  // namespace torch_pool
