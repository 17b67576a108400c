#pragma once

#include <deque>
#include <memory>
#include <vector>

#include "driver/driver.h"
#include "pool/capture_gate.h"
#include "pool/stats.h"

namespace torch_pool {

/// A device whose work may touch a pool's memory: the pool's own, or a peer.
struct Accessor {
  std::shared_ptr<Driver> driver;
  std::shared_ptr<CaptureGate> gate;
};

/// Tells when freed memory is idle on every stream. Not thread-safe.
///
/// Note [Epochs]. A free stamps its block with `now()`, the serial number of the next fence, and
/// makes no driver call. The block is *clean* once that fence, or a later one, has passed.
class Timeline {
 public:
  Timeline(Accessor own, Activity& activity) : accessors_{std::move(own)}, activity_(activity) {}

  [[nodiscard]] Epoch now() const { return recorded_ + 1; }
  [[nodiscard]] Epoch passed() const { return passed_; }

  /// The pool's own device comes first.
  [[nodiscard]] const std::vector<Accessor>& accessors() const { return accessors_; }
  void add_peer(Accessor peer) { accessors_.push_back(std::move(peer)); }

  void allow_fences(bool allowed) { fences_allowed_ = allowed; }

  /// Records a fence on every accessor, unless one lacks fences or may be capturing.
  void record(Need need);
  /// Learns which fences have passed.
  void poll(Need need);

  /// The fences that were recorded and not yet seen to pass, oldest first.
  [[nodiscard]] std::vector<Epoch> outstanding() const;
  /// Whether `order_after` can be called for `epoch`.
  [[nodiscard]] bool covers(Epoch epoch) const;
  /// Makes `stream` wait on the device until memory stamped with `epoch` is idle.
  void order_after(Stream stream, Epoch epoch);

  /// Waiting on the host takes three steps, so that the pool can drop its lock for the second.
  [[nodiscard]] Epoch begin_drain() { return ++recorded_; }
  [[nodiscard]] static bool synchronize(const std::vector<Accessor>& accessors, Need need);
  void end_drain(Epoch epoch);

 private:
  struct Fence {
    Epoch epoch = 0;
    std::vector<std::unique_ptr<Event>> events;  ///< In the order of `accessors_`.
  };

  [[nodiscard]] bool has_passed(const Fence& fence, Need need) const;

  Epoch recorded_ = 0;
  Epoch passed_ = 0;
  bool fences_allowed_ = true;
  std::vector<Accessor> accessors_;
  std::deque<Fence> fences_;
  Activity& activity_;
};

}  // namespace torch_pool
