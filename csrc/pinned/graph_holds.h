#pragma once

#include <map>
#include <set>
#include <vector>

#include "pool/block_notes.h"

namespace torch_pool {

/// Which graphs hold which blocks of pinned memory. Not thread-safe.
///
/// A replay repeats a captured copy without telling anyone. So a block that was made or copied
/// during a capture is not reused until every graph of that capture's pool is gone.
class GraphHolds {
 public:
  /// Whether a capture is under way, about to begin, or failed without ending.
  [[nodiscard]] bool expects_capture() const { return !captures_.empty(); }
  [[nodiscard]] bool is_capturing() const;

  void begin(const PoolId& id, const Use& origin);
  void end(const PoolId& id);
  void release(const PoolId& id);

  /// Has the captures under way hold the block, if `use` is part of one. True if so.
  bool hold_if_captured(Block& block, const Use& use);
  [[nodiscard]] bool holds(Block& block) const { return !held_.empty() && held_.contains(&block); }
  /// Forgets and returns the blocks that are freed and whose graphs are gone. It first waits for
  /// their devices, where a last replay may be running.
  [[nodiscard]] std::vector<Block*> take_released();

 private:
  struct Holders {
    std::set<PoolId> pools;
    std::set<Driver*> devices;
  };

  std::vector<std::pair<PoolId, Use>> captures_;
  std::map<PoolId, int> graphs_;
  std::map<Block*, Holders> held_;
};

}  // namespace torch_pool
