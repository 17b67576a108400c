#pragma once

#include <memory>
#include <optional>
#include <set>

#include "order/captures.h"

namespace torch_pool {

/// All the streams of one device, as far as a pool knows them. Safe from any thread.
///
/// Note [Fences]. A fence is an event on every stream, because a program may use a tensor on any of
/// them without saying so. CUDA's one event for a whole context would be cheaper, but it destroys
/// any capture under way, and other libraries capture without notice.
///
/// An external stream may be touched only during a call that names it. So while one has memory in
/// the pool, only that stream's own calls can record a fence.
class DeviceStreams {
 public:
  explicit DeviceStreams(std::shared_ptr<StreamCalls> driver) : driver_(std::move(driver)) {}

  [[nodiscard]] StreamCalls& driver() const { return *driver_; }
  [[nodiscard]] Captures& captures() { return captures_; }

  /// Call for each stream that is given memory.
  void note(Stream stream);
  [[nodiscard]] bool has_external() const { return !copy_under(mutex_, external_).empty(); }
  /// Forgets the external streams that are not among `owners`. Makes no driver call.
  void keep_only(const std::set<Stream>& owners);

  /// Whether `record_fence` stands a chance. Makes no driver call.
  [[nodiscard]] bool can_fence(std::optional<Stream> current) const;
  /// Appends an event for each stream. False if one of them is capturing or out of reach.
  [[nodiscard]] bool record_fence(std::optional<Stream> current, Events& events);
  /// Waits on the host for all queued work.
  void synchronize();

 private:
  std::shared_ptr<StreamCalls> driver_;
  Captures captures_{*driver_};
  mutable SpinLock mutex_;
  std::set<Stream> external_;
};

}  // namespace torch_pool
