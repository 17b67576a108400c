#pragma once

#include <map>
#include <mutex>

#include "guard/host.h"
#include "pool/pool.h"

namespace torch_pool {

/// The reservations on one pool, which add up to its floor. Safe from any thread.
class Reservations {
 public:
  enum class Id : std::uint64_t {};

  Reservations(Pool& pool, const Host& host) : pool_(pool), host_(host) {}

  /// Waits up to `timeout` for memory that could ever fit, then throws `OutOfMemory`.
  [[nodiscard]] Id make(Bytes size, Seconds timeout, Stream stream);
  /// Zero once released.
  [[nodiscard]] Bytes size_of(Id id);
  /// Releases one reservation or, with no id, all. Idle memory goes back to the device.
  void release(std::optional<Id> id, Stream stream);

 private:
  Pool& pool_;
  const Host& host_;
  std::mutex mutex_;
  std::map<Id, Bytes> sizes_;
  std::uint64_t made_ = 0;
};

}  // namespace torch_pool
