#pragma once

#include <memory>
#include <mutex>
#include <unordered_set>

#include "guard/guard.h"

namespace torch_pool {

/// A pointer that is null, unknown or freed already.
class InvalidPointer : public Error {
 public:
  using Error::Error;
};

class UseAfterClose : public Error {
 public:
  using Error::Error;
};

/// Memory without a tensor around it, from the same pool and under the same budget.
/// Safe from any thread.
class MemoryManager {
 public:
  explicit MemoryManager(std::shared_ptr<Guard> guard) : guard_(std::move(guard)) {}
  MemoryManager(const MemoryManager&) = delete;
  MemoryManager& operator=(const MemoryManager&) = delete;
  ~MemoryManager() { close(); }

  [[nodiscard]] Address allocate(Bytes size, Stream stream);
  /// The memory may be reused by work queued later on the stream that it was allocated for.
  void free(Address address);
  /// Frees all that it still owns. Closing twice is harmless.
  void close();

 private:
  void require_open() const;

  std::shared_ptr<Guard> guard_;
  std::mutex mutex_;
  std::unordered_set<Address> owned_;
  bool closed_ = false;
};

}  // namespace torch_pool
