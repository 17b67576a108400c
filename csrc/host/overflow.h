#pragma once

#include "host/spill.h"

namespace torch_pool {

/// Learns how far a job is over the room that it has.
///
/// A job's *need* is the bytes that would be live if nothing were offloaded. Its *floor* is the
/// need less the saved activations that could be sent away. Only demotion lowers that.
class Overflow {
 public:
  /// What offloading has done to the live bytes.
  struct Aside {
    Bytes away = 0;      ///< Sent to the host, and freed on the device.
    Bytes sendable = 0;  ///< Still on the device, or back on it.
    Bytes optional = 0;  ///< Copies that are made only where there is room.
  };
  /// What has to be off the device at a step's peak.
  struct Excess {
    Bytes in_all = 0;
    Bytes demoted = 0;  ///< The least of that which has to be demoted.
  };

  Overflow(SharedArena& arena, GaugeCalls& driver) : arena_(arena), driver_(driver) {}

  /// Call at each change. Returns how many more bytes fit on the device, or less than zero.
  std::int64_t note(const Aside& aside);
  /// The bytes that could be live on the device now. It asks the device.
  Bytes measure_room();
  /// Starts a new stretch of a step. Returns how far the need rose in the one before.
  Bytes take_rise();
  /// Ends a step, and foretells the next from the latest ones.
  Excess close_step();
  /// Forgets the steps so far.
  void start_again();
  /// A request has failed, so the margin may be too narrow. Returns the bytes that are missing.
  Bytes note_shortage(Bytes requested);
  /// Promoted memory had to be demoted again, so more steps are remembered from now on.
  void note_relapse();
  [[nodiscard]] Bytes need() { return need_now(arena_.lock()); }
  /// The host pages under live blocks.
  [[nodiscard]] Bytes on_host() { return used_host_bytes(arena_.lock()); }

 private:
  struct Step {
    Bytes start = 0;  ///< The need when it began.
    Bytes need = 0;
    Bytes floor = 0;
  };

  struct State {
    Aside aside;
    Step step;
    Step stretch;
    std::vector<Step> earlier;
    std::size_t remembered = 1;
    Bytes room = 0;
    Bytes stranded = 0;  ///< The most that was free but of no use when a request failed.

    [[nodiscard]] Bytes usable() const;
  };

  /// Brings the peaks of the step and the stretch up to date.
  State& sample(const ArenaLock& lock);
  [[nodiscard]] Bytes need_at(const ArenaLock& lock, Bytes live);
  [[nodiscard]] Bytes need_now(const ArenaLock& lock) {
    return need_at(lock, lock->ledger().live());
  }
  [[nodiscard]] static Bytes used_host_bytes(const ArenaLock& lock);

  SharedArena& arena_;
  GaugeCalls& driver_;
  UnderLock<State> state_;
};

}  // namespace torch_pool
