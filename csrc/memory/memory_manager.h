#pragma once

#include <atomic>

#include "memory/buffer.h"

namespace torch_pool {

/// Memory without a tensor around it, from the same pool and under the same budget.
/// Safe from any thread.
class MemoryManager {
 public:
  explicit MemoryManager(std::shared_ptr<Guard> guard) : guard_(std::move(guard)) {}
  MemoryManager(const MemoryManager&) = delete;
  MemoryManager& operator=(const MemoryManager&) = delete;
  // NOLINTNEXTLINE(bugprone-exception-escape): only for a fault in the pool.
  ~MemoryManager() { close(); }

  [[nodiscard]] Address allocate(Bytes size, Stream stream);
  /// The memory may be reused by work queued later on the stream that it was allocated for.
  void free(Address address);
  /// Frees all that it still owns. Closing twice is harmless.
  void close();

 private:
  void require_open() const;

  std::shared_ptr<Guard> guard_;
  SpinLock mutex_;
  AddressTable<MemoryManager> owned_;  ///< A set, which unlike a standard one needs no `malloc`.
  std::atomic<bool> closed_{false};
};

}  // namespace torch_pool
