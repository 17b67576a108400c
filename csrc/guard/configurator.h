#pragma once

#include <atomic>
#include <mutex>

#include "guard/reservations.h"

namespace torch_pool {

/// Changes a pool's settings together with the reservation that `reserve` asks for: all of it, or
/// nothing. Safe from any thread.
///
/// That reservation waits for the device's first allocation. When the setting is given to the whole
/// process, only the first device that allocates makes it.
class Configurator {
 public:
  using Change = std::function<void(Settings&)>;
  /// Shared by the devices of a process.
  using FirstUsed = std::shared_ptr<std::atomic<const Configurator*>>;

  enum class Scope : std::uint8_t { device, process };

  Configurator(Pool& pool, Reservations& reservations, const Runtime& runtime, FirstUsed first_used)
      : pool_(pool),
        reservations_(reservations),
        runtime_(runtime),
        first_used_(std::move(first_used)) {}

  /// `stream` is the caller's current one.
  void configure(const Change& change, Stream stream, Scope scope);
  /// Call before the device's first allocation, from each thread that makes one. If it throws, call
  /// it again for the next, so that a job cannot run on without its reservation.
  void prepare();

 private:
  [[nodiscard]] std::unique_lock<std::recursive_mutex> lock_patiently();
  void change_with_reservation(const Change& change, Stream stream);

  Pool& pool_;
  Reservations& reservations_;
  const Runtime& runtime_;
  FirstUsed first_used_;
  /// A warning may run code that allocates, and so come back here.
  std::recursive_mutex mutex_;
  bool is_used_ = false;
  bool is_chosen_ = false;  ///< `reserve` was given for this very device.
  bool is_applied_ = false;
};

}  // namespace torch_pool
