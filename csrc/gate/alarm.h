#pragma once

#include <c10/core/StorageImpl.h>

namespace torch_pool {

/// The mark of a guarded storage. See Note [Marks].
///
/// While it is set, it owns the memory, and the storage has only its address. Before anyone gets a
/// pointer that allows writing, it calls `DeviceGate::expose`.
class Alarm {
 public:
  Alarm() = default;
  Alarm(const Alarm&) = delete;
  Alarm& operator=(const Alarm&) = delete;
  ~Alarm();

  [[nodiscard]] bool is_set() const { return memory_.get() != nullptr; }
  /// The storage must have no other mark, and be the same each time.
  void set(c10::StorageImpl& storage);
  /// Gives the memory back. False, and it stays set, if the storage has other memory by now.
  bool clear(c10::StorageImpl& storage);
  /// Frees the memory of a storage that is gone or resized, and keeps `other` in its place.
  void replace_memory(c10::DataPtr other) { memory_ = std::move(other); }

 private:
  class Tripwire;

  c10::DataPtr memory_;
  Tripwire* tripwire_ = nullptr;
};

}  // namespace torch_pool
