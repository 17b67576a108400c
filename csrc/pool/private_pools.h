#pragma once

#include "arena/snapshot.h"
#include "growth/reclaimer.h"

namespace torch_pool {

/// The layout of a private pool, to return to later.
struct Checkpoint {
  PoolId pool;
  std::vector<SegmentView> segments;
};

struct Restored {
  std::vector<Address> freed;
  std::vector<Address> allocated;
};

/// The pools of graphs and of `MemPool`: their lives, the routes into them, and their checkpoints.
///
///
/// Note [Recognising a capture]. PyTorch opens a route before every capture, but also for
/// `use_mem_pool`. A capture's filter accepts only a stream that is already capturing, so a route
/// that rejects the stream it was opened on announces a capture.
class PrivatePools {
 public:
  PrivatePools(SharedArena& arena, StreamOrder& order, Reclaimer& reclaimer)
      : arena_(arena), order_(order), reclaimer_(reclaimer) {}

  void retain(const PoolId& id, std::shared_ptr<SegmentSource> source = nullptr);
  /// Does nothing for a pool that is unknown or released already.
  void release(const PoolId& id);
  [[nodiscard]] int references(const PoolId& id);
  void set_serves_on_oom(const PoolId& id, bool serves);
  void set_whole_segments(const PoolId& id);

  /// Retains the pool, and sends it the allocations that `filter` accepts. A pool that has no
  /// pages yet joins the region of `tag`.
  void begin_route(const PoolId& id, Routes::Filter filter, Stream current, Tag tag = nullptr);
  void end_route(const PoolId& id, std::optional<Stream> current);
  /// Tells the pool that `stream` has begun or ended a capture.
  void note_capture(Stream stream);

  [[nodiscard]] std::vector<Address> live_addresses(const PoolId& id);
  [[nodiscard]] Checkpoint checkpoint(const PoolId& id, const Caller& caller);
  /// Frees every block of the pool, then makes those of the checkpoint live again.
  Restored restore(const Checkpoint& checkpoint, const Caller& caller);

 private:
  /// Locks once no block of the pool is pending.
  [[nodiscard]] ArenaLock lock_without_pending(const PoolId& id, Stream current);

  SharedArena& arena_;
  StreamOrder& order_;
  Reclaimer& reclaimer_;
};

}  // namespace torch_pool
