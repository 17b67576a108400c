#pragma once

#include <atomic>
#include <cstdint>

#include "base/errors.h"
#include "base/units.h"

namespace torch_pool {

/// What a device offers. Known without creating a context on it.
struct DeviceTraits {
  int ordinal = 0;
  Bytes capacity = 0;
  Bytes granularity = 2 * kMiB;      ///< Pages and their addresses are multiples of this.
  Bytes address_budget = 32 * kTiB;  ///< The most addresses that one pool should reserve.
  bool has_virtual_memory = true;
  bool can_export_pages = true;
  /// False for a simulated device that invents its addresses, so that `ulimit -v` cannot limit
  /// them.
  bool has_real_addresses = true;
};

/// What every part of the driver's interface has in common. All of them are safe from any thread.
///
/// A call that fails throws `DriverError` and changes nothing. Only the calls that say so wait for
/// queued work.
class Device {
 public:
  Device() = default;
  Device(const Device&) = delete;
  Device& operator=(const Device&) = delete;
  virtual ~Device() = default;

  [[nodiscard]] virtual const DeviceTraits& traits() const = 0;
  /// The same in every process that uses the device. Empty if no other process can.
  [[nodiscard]] virtual std::string uuid() = 0;

  /// Runs a step whose failure loses nothing, because it is tried again later or is only clean-up.
  /// False if the driver failed.
  template <typename Step>
  bool attempt(const Step& step) {
    try {
      step();
      return true;
    } catch (const DriverError&) {
      ++ignored_errors_;
      return false;
    }
  }

  /// Runs a step that cannot be left out, such as a roll-back. Only a dead device fails every try.
  template <typename Step>
  void insist(const Step& step) {
    constexpr int kTries = 16;
    for (int tried = 1; tried < kTries; ++tried) {
      if (attempt(step)) return;
    }
    step();
  }

  /// How many errors `attempt` and `insist` have kept from their callers.
  [[nodiscard]] std::uint64_t ignored_errors() const { return ignored_errors_; }

 private:
  std::atomic<std::uint64_t> ignored_errors_{0};
};

}  // namespace torch_pool
