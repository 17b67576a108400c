#pragma once

#include <memory>

#include "order/pending_frees.h"
#include "order/timeline.h"

namespace torch_pool {

/// All that tells a pool when its freed memory may be used again. Safe from any thread.
struct StreamOrder {
  StreamOrder(std::shared_ptr<StreamCalls> calls, ActivityLog& activity)
      : driver(*calls),
        streams(std::make_shared<DeviceStreams>(std::move(calls))),
        timeline(streams, activity) {}

  /// `stream` if it lasts, or else the default one. It suits memory that is idle on every stream.
  [[nodiscard]] Stream lasting_or_default(Stream stream) const {
    return driver.is_lasting(stream) ? stream : Stream{};
  }

  StreamCalls& driver;
  const std::shared_ptr<DeviceStreams> streams;  ///< The timelines of peers share it.
  Captures& captures = streams->captures();
  Timeline timeline;
  PendingFrees pending;
};

}  // namespace torch_pool
