#pragma once

#include <atomic>
#include <filesystem>
#include <span>

#include "base/descriptor.h"
#include "base/units.h"

namespace torch_pool {

/// One process's part of a simulated device that several share. Not thread-safe.
///
/// A file has a slot for each of them, with the bytes that it uses. A slot counts for as long as it
/// is locked, so a process that is killed gives its memory back, as on a GPU. Nobody ever waits for
/// a lock, so one that is stopped holds up no other.
class SimTenancy {
 public:
  /// Throws `Error` if the file cannot be used, or every slot is taken.
  explicit SimTenancy(const std::filesystem::path& file);
  SimTenancy(const SimTenancy&) = delete;
  SimTenancy& operator=(const SimTenancy&) = delete;
  ~SimTenancy();

  void set_used(Bytes size) { slots_[own_] = size; }
  [[nodiscard]] Bytes used_by_others() const;

 private:
  Descriptor file_;
  std::span<std::atomic<Bytes>> slots_;
  std::size_t own_ = 0;
};

}  // namespace torch_pool
