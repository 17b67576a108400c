#pragma once

#include <optional>
#include <string>
#include <vector>

#include "pool/pool.h"
#include "trace/portrait.h"
#include "trace/trace.h"

namespace torch_pool {

struct ReplayResult {
  std::size_t events = 0;                    ///< Those that were carried out.
  std::optional<std::string> out_of_memory;  ///< The error that ended the replay early.
  Stats stats;
  /// The last entry is for what follows the last step, if anything does.
  std::vector<std::uint64_t> driver_calls_by_step;
  Portrait portrait;
};

/// Hears now and then how many events are done. It may throw, to end the replay.
using Progress = std::function<void(std::size_t)>;

struct Observers {
  Progress progress{};
  bool portrays = false;  ///< Whether to fill in the result's portrait.
};

/// Replays on a pool of its own.
ReplayResult replay(const Trace& trace, const std::shared_ptr<Driver>& driver,
                    const Settings& settings, const Observers& observers = {});

/// Replays on a simulated device whose streams finish each event's work `lag` events later.
ReplayResult simulate(const Trace& trace, Bytes capacity, const Settings& settings, std::size_t lag,
                      const Observers& observers = {});

}  // namespace torch_pool
