#pragma once

#include "host/spill.h"

namespace torch_pool {

/// Knows how many bytes can be live on the device, and how many are. Safe from any thread.
class Room {
 public:
  struct Reading {
    Bytes usable = 0;     ///< As of the last `measure`, less a margin.
    Bytes on_device = 0;  ///< Live.
    Bytes on_host = 0;    ///< Live, and spilled or demoted.
  };

  Room(SharedArena& arena, GaugeCalls& driver) : arena_(arena), driver_(driver) {}

  [[nodiscard]] Reading read() { return read(arena_.lock()); }
  /// Asks the device first.
  Reading measure();
  /// A request has failed, so the margin may be too narrow. Returns the bytes that are missing.
  Bytes note_shortage(Bytes requested);
  void forget_shortages() { state_(arena_.lock()).stranded = 0; }

 private:
  struct State {
    Bytes room = 0;
    Bytes stranded = 0;  ///< The most that was free but of no use when a request failed.
  };

  [[nodiscard]] Reading read(const ArenaLock& lock);

  SharedArena& arena_;
  GaugeCalls& driver_;
  UnderLock<State> state_;
};

}  // namespace torch_pool
