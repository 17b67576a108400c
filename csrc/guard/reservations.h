#pragma once

#include <map>
#include <mutex>

#include "base/runtime.h"
#include "pool/pool.h"

namespace torch_pool {

/// The reservations on one pool, which add up to its floor. Safe from any thread.
class Reservations {
 public:
  enum class Id : std::uint64_t {};
  /// The one that the `reserve` setting asks for.
  static constexpr Id kOfSettings{0};

  Reservations(Pool& pool, const Runtime& runtime) : pool_(pool), runtime_(runtime) {}

  /// Waits up to `timeout` for memory that could ever fit, then throws `OutOfMemory`.
  [[nodiscard]] Id make(Bytes size, Seconds timeout, Stream stream);
  void grow(Id id, Bytes size, Seconds timeout, Stream stream);
  /// Makes one smaller by up to `size`. `lower` must lower the pool's floor by what it is given, or
  /// throw. Idle memory goes back to the device.
  void shrink(Id id, Bytes size, Stream stream, const std::function<void(Bytes)>& lower);
  /// Zero once released.
  [[nodiscard]] Bytes size_of(Id id);
  /// Releases one reservation or, with no id, all. Idle memory goes back to the device.
  void release(std::optional<Id> id, Stream stream);

 private:
  void trim(Stream stream);

  Pool& pool_;
  const Runtime& runtime_;
  std::mutex mutex_;
  std::map<Id, Bytes> sizes_;
  std::atomic<std::uint64_t> made_{0};
};

}  // namespace torch_pool
