#pragma once

#include "arena/snapshot.h"
#include "host/pause.h"
#include "host/spill.h"
#include "pool/out_of_memory.h"
#include "pool/totals.h"

namespace torch_pool {

/// Answers questions about a pool.
class Inspector {
 public:
  Inspector(SharedArena& arena, PageStore& pages, StreamOrder& order, Pause& pause)
      : arena_(arena), pages_(pages), order_(order), pause_(pause) {}

  /// Makes no driver call. The figures that are sampled may be out of date.
  [[nodiscard]] Stats stats();
  /// Brings those up to date.
  void sample();
  /// Now and then, does the same for the stranded bytes alone.
  void note_miss();

  [[nodiscard]] Account account();
  [[nodiscard]] Totals totals();
  [[nodiscard]] Shortage shortage(Bytes requested, Purpose purpose);
  /// Adds what costs too much to find out unless an error will show it.
  void add_details(Shortage& shortage);
  /// The largest request that `stream` could be given without any wait.
  [[nodiscard]] Bytes largest_request(Stream stream);
  [[nodiscard]] Snapshot snapshot(const PoolId& only, bool with_history);

  /// Recounts from the blocks, so that a drifting counter cannot vouch for itself. Linear time.
  void check_invariants();

 private:
  void sample_stranded(const ArenaLock& lock);
  void check_blocks(const ArenaLock& lock) const;
  void check_pages(const ArenaLock& lock) const;

  SharedArena& arena_;
  PageStore& pages_;
  StreamOrder& order_;
  Pause& pause_;
  UnderLock<std::uint64_t> misses_unsampled_;
};

}  // namespace torch_pool
