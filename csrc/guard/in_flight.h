#pragma once

#include <list>
#include <memory>
#include <mutex>

#include "pool/pool.h"

namespace torch_pool {

/// Keeps things alive until the device has finished with them. Safe from any thread.
///
/// Letting go may run foreign code, so it happens on a caller's thread and under no lock.
class InFlight {
 public:
  explicit InFlight(Pool& pool) : pool_(pool) {}

  /// Until the work now queued on `stream` is done.
  void hold(Stream stream, std::shared_ptr<void> thing);
  /// Until all the work now queued is done. It waits here, unless a capture forbids that.
  void hold_for_device(std::shared_ptr<void> thing);

  /// Lets go of what is finished. True if there was any.
  bool collect();
  /// The same, and waits for the device if that is all that some things wait for.
  void collect_all();
  /// Waits for all that it holds, and lets go. False if that gained nothing.
  bool finish();
  /// Waits for the device, and lets go of everything. False, at once, during a capture.
  [[nodiscard]] bool synchronize();

 private:
  struct Entry {
    std::shared_ptr<Event> event;  ///< Null if only a wait for the whole device will do.
    std::shared_ptr<void> thing;
  };

  Pool& pool_;
  std::mutex mutex_;
  std::list<Entry> entries_;
};

}  // namespace torch_pool
