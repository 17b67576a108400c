#pragma once

#include <array>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <optional>

#include "pool/pool.h"

namespace torch_pool {

enum class Pressure : std::uint8_t { none, low, medium, high, critical };

/// The bytes in use at which each level of pressure begins, given one account of the device.
class PressureScale {
 public:
  explicit PressureScale(const Account& account);

  [[nodiscard]] Pressure level(Bytes used) const;
  [[nodiscard]] Band band(Pressure level) const;

 private:
  std::array<Bytes, 6> starts_{};
};

/// Carries each change of pressure from the allocating thread to one that listens.
class PressureChanges {
 public:
  /// Starts from `level`, which is not a change.
  void open(Pressure level);
  void close();
  [[nodiscard]] bool is_open();

  /// Never blocks for long, so it may run under a pool's lock.
  void note(Pressure level);
  /// Waits for the next change. Empty once closed.
  [[nodiscard]] std::optional<Pressure> next();

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::optional<Pressure> latest_;  ///< Empty while closed.
  std::deque<Pressure> unheard_;
};

}  // namespace torch_pool
