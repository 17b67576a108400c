#pragma once

#include "features/spiller.h"

namespace torch_pool {

/// Learns how far a job is over the room that it has. Safe from any thread, without the pool's
/// lock.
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

  Overflow(Arena& arena, PageStore& pages, Spiller& spiller)
      : arena_(arena), pages_(pages), spiller_(spiller) {}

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
  [[nodiscard]] Bytes need();
  /// The host pages under live blocks.
  [[nodiscard]] Bytes on_host();

 private:
  struct Step {
    Bytes start = 0;  ///< The need when it began.
    Bytes need = 0;
    Bytes floor = 0;
  };

  // These need the lock.

  void sample();
  [[nodiscard]] Bytes need_at(Bytes live) const;
  [[nodiscard]] Bytes live_bytes(Bytes counted) const;
  [[nodiscard]] Bytes used_host_bytes();
  [[nodiscard]] Bytes usable() const;

  Arena& arena_;
  PageStore& pages_;
  Spiller& spiller_;
  // Under the pool's lock.
  Aside aside_;
  Step step_;
  Step stretch_;
  std::vector<Step> earlier_;
  std::size_t remembered_ = 1;
  Bytes room_ = 0;
  Bytes stranded_ = 0;  ///< The most that was free but of no use when a request failed.
};

}  // namespace torch_pool
