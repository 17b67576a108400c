#pragma once

#include "driver/memory_calls.h"
#include "driver/red_zone_calls.h"
#include "driver/stream_calls.h"

namespace torch_pool {

/// How a host thread waits for the device. The values are CUDA's.
enum class Schedule : std::uint8_t { automatic = 0, spin = 1, yield = 2, blocking_sync = 4 };

/// The device's primary context, which is never released.
class ContextCalls : public virtual Device {
 public:
  [[nodiscard]] virtual std::uintptr_t context_handle() = 0;
  /// Makes that context the calling thread's, until `pop_context`.
  virtual void push_context() = 0;
  virtual void pop_context() = 0;
  [[nodiscard]] virtual Schedule schedule() = 0;
  virtual void set_schedule(Schedule schedule) = 0;
};

/// The one door to a device. A part of the pool takes only the calls that it needs.
class Driver : public PageCalls,
               public SegmentCalls,
               public PinCalls,
               public StreamCalls,
               public RedZoneCalls,
               public ContextCalls {};

}  // namespace torch_pool
