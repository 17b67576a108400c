#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <vector>

#include "ledger/activity.h"
#include "order/device_streams.h"

namespace torch_pool {

/// Tells when freed memory is idle on every stream. Safe from any thread.
///
/// Note [Epochs]. A free stamps its block with `now()`, the serial number of the next fence, and
/// makes no driver call. The block is *clean* once that fence, or a later one, has passed.
class Timeline {
 public:
  Timeline(std::shared_ptr<DeviceStreams> own, ActivityLog& activity)
      : own_(*own), devices_{std::move(own)}, activity_(activity) {}

  // These make no driver call.

  [[nodiscard]] Epoch now() const { return now_; }
  [[nodiscard]] Epoch passed() const { return passed_; }
  /// The fences that were recorded and not yet seen to pass, oldest first.
  [[nodiscard]] std::vector<Epoch> outstanding() const;
  /// Whether `order_after` can be called for `epoch`.
  [[nodiscard]] bool covers(Epoch epoch) const;
  /// From now on, fences and waits cover the streams of `peer` too.
  void add_peer(std::shared_ptr<DeviceStreams> peer);
  void allow_fences(bool allowed) { fences_allowed_ = allowed; }

  /// Records a fence if it can, and never throws. `current` is the stream that the caller is using.
  void record(std::optional<Stream> current = std::nullopt);
  /// Learns which fences have passed.
  void poll();
  /// Waits on the host for one of the outstanding fences.
  void wait_for(Epoch epoch);
  /// Makes `stream` wait on the device until memory stamped with `epoch` is idle.
  void order_after(Stream stream, Epoch epoch);
  /// Waits on the host until all that was freed so far is clean. False, at once, during a capture.
  [[nodiscard]] bool synchronize();
  /// Waits on the host for all queued work, during a capture too. No fence counts as passed.
  void wait_for_devices();

 private:
  struct Fence {
    Events events;
    std::atomic<std::size_t> passed{0};  ///< So many of the events are known to have passed.
  };

  /// The oldest fence that covers `epoch`, or null.
  [[nodiscard]] std::pair<Epoch, std::shared_ptr<Fence>> fence_from(Epoch epoch) const;
  void pass(Epoch epoch);

  std::atomic<Epoch> now_{1};
  std::atomic<Epoch> passed_{0};
  std::atomic<bool> fences_allowed_{true};
  DeviceStreams& own_;
  mutable SpinLock mutex_;
  std::vector<std::shared_ptr<DeviceStreams>> devices_;
  std::map<Epoch, std::shared_ptr<Fence>> fences_;
  ActivityLog& activity_;
};

}  // namespace torch_pool
