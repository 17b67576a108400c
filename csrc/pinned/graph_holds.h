#pragma once

#include <map>
#include <set>
#include <vector>

#include "arena/block_notes.h"

namespace torch_pool {

/// Which graphs hold which blocks of pinned memory. It makes no driver call. Not thread-safe.
///
/// A replay repeats a captured copy without telling anyone. So a block that was made or copied
/// during a capture is not reused until every graph of that capture's pool is gone.
class GraphHolds {
 public:
  /// Blocks whose graphs are gone, and the devices on which a last replay may still be running.
  struct Released {
    std::vector<Block*> blocks;
    std::set<StreamCalls*> devices;
  };

  /// Whether a capture is under way, about to begin, or failed without ending.
  [[nodiscard]] bool expects_capture() const { return !captures_.empty(); }

  /// Forgets the captures on a stream that is not capturing: they failed, and never ended.
  void forget_captures_on(const Use& origin);
  void begin(const PoolId& id, const Use& origin);
  void end(const PoolId& id);
  void release(const PoolId& id);

  /// Has the captures under way hold the block, which one of them uses on `device`.
  void hold(Block& block, StreamCalls& device);
  [[nodiscard]] bool holds(Block& block) const { return !held_.empty() && held_.contains(&block); }
  /// Forgets and returns the blocks that are freed and whose graphs are gone.
  [[nodiscard]] Released take_released();

 private:
  struct Holders {
    std::set<PoolId> pools;
    std::set<StreamCalls*> devices;
  };

  std::vector<std::pair<PoolId, Use>> captures_;
  std::map<PoolId, int> graphs_;
  std::map<Block*, Holders> held_;
};

}  // namespace torch_pool
