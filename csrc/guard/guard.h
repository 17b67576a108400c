#pragma once

#include <atomic>
#include <memory>
#include <mutex>

#include "base/ticker.h"
#include "cooperation/cooperation.h"
#include "guard/configurator.h"
#include "guard/in_flight.h"
#include "guard/pressure.h"
#include "guard/recovery.h"
#include "guard/reservations.h"
#include "guard/spare_streams.h"
#include "pool/scopes.h"

namespace torch_pool {

class Offloader;

/// One device's pool, and all that watches over it. Safe from any thread.
class Guard {
 public:
  struct Surroundings {
    Runtime runtime{};
    std::function<void()> collect_shared{};
    std::function<bool()> release_inherited = [] { return false; };
    Configurator::FirstUsed first_used = std::make_shared<std::atomic<const Configurator*>>();
  };

  Guard(std::shared_ptr<Driver> driver, const Settings& settings, Surroundings surroundings);
  Guard(const Guard&) = delete;
  Guard& operator=(const Guard&) = delete;
  ~Guard();

  [[nodiscard]] Pool& pool() { return pool_; }
  [[nodiscard]] const Runtime& runtime() const { return surroundings_.runtime; }
  [[nodiscard]] Offloader& offloader() { return *offloader_; }
  [[nodiscard]] UseWatch& watch() { return watch_; }
  [[nodiscard]] Recovery& recovery() { return recovery_; }
  [[nodiscard]] Reservations& reservations() { return reservations_; }
  [[nodiscard]] Scopes& scopes() { return scopes_; }
  [[nodiscard]] InFlight& in_flight() { return in_flight_; }
  [[nodiscard]] Cooperation& cooperation() { return cooperation_; }
  [[nodiscard]] SpareStreams& spare_streams() { return spare_streams_; }

  /// All of the change, or none. `stream` is the caller's current one.
  void configure(const Configurator::Change& change, Stream stream = {},
                 Configurator::Scope scope = Configurator::Scope::device);

  /// The latest request that ended in an error.
  [[nodiscard]] std::optional<Shortage> last_oom();

  [[nodiscard]] Pressure pressure();
  /// While listening, `next_pressure` returns each change in turn. It is empty after the end.
  void start_listening();
  void stop_listening();
  [[nodiscard]] std::optional<Pressure> next_pressure() { return changes_.next(); }

  /// From now on, `is_paused` says whether the device had less than `threshold` free at last look.
  void start_watchdog(Bytes threshold, Seconds interval);
  void stop_watchdog();
  [[nodiscard]] bool is_paused();
  /// False if it is still paused after `timeout`.
  [[nodiscard]] bool wait_if_paused(Seconds timeout);

  /// Ends all background work, for good.
  void shut_down();

 private:
  struct Watchdog {
    Bytes threshold = 0;
    Seconds interval{};
    bool paused = false;
  };

  [[nodiscard]] Hooks hooks();
  /// The pool's hook of that name. Throws `PauseError` if a thread stays inside an operator.
  void while_untouched(const std::function<void()>& swap);
  [[nodiscard]] std::optional<Seconds> tick();
  void follow_pressure();
  [[nodiscard]] std::optional<Seconds> check_watchdog();

  Surroundings surroundings_;
  Pool pool_;
  std::unique_ptr<Offloader> offloader_;
  UseWatch watch_;
  Recovery recovery_{surroundings_.runtime};
  Reservations reservations_{pool_, surroundings_.runtime};
  Configurator configurator_{pool_, reservations_, surroundings_.runtime, surroundings_.first_used};
  Scopes scopes_{pool_};
  InFlight in_flight_{pool_};
  SpareStreams spare_streams_{pool_.driver()};
  PressureChanges changes_;
  Cooperation cooperation_{pool_, scopes_, *offloader_, watch_, surroundings_.runtime};

  std::mutex mutex_;  ///< A leaf, for the members below.
  std::optional<Shortage> last_oom_;
  std::optional<Watchdog> watchdog_;

  Ticker ticker_{[this] { return tick(); }};  ///< Last, so that its thread ends first.
};

}  // namespace torch_pool
