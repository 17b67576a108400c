#pragma once

#include "arena/snapshot.h"
#include "features/pauser.h"
#include "features/spiller.h"
#include "pool/books.h"
#include "pool/out_of_memory.h"

namespace torch_pool {

/// Answers questions about a pool. Safe from any thread, without the pool's lock.
class Inspector {
 public:
  Inspector(Arena& arena, PageStore& pages, StreamOrder& order, const Pauser& pauser,
            Spiller& spiller, const ActivityLog& activity)
      : arena_(arena),
        pages_(pages),
        order_(order),
        pauser_(pauser),
        spiller_(spiller),
        activity_(activity) {}

  /// Makes no driver call. The figures that are sampled may be out of date.
  [[nodiscard]] Stats stats();
  /// Brings those up to date.
  void sample();
  /// Now and then, does the same for the stranded bytes alone.
  void note_miss();

  [[nodiscard]] Bytes live_bytes();
  [[nodiscard]] Account account();
  [[nodiscard]] Books books();
  [[nodiscard]] Shortage shortage(Bytes requested, Purpose purpose);
  /// Adds what costs too much to find out unless an error will show it.
  void add_details(Shortage& shortage);
  /// The largest request that `stream` could be given without any wait.
  [[nodiscard]] Bytes largest_request(Stream stream);
  [[nodiscard]] Snapshot snapshot(const PoolId& only, bool with_history);

  /// Recounts from the blocks, so that a drifting counter cannot vouch for itself. Linear time.
  void check_invariants();

 private:
  void sample_stranded();
  void sample_splits();
  void check_blocks() const;
  void check_pages() const;

  Arena& arena_;
  PageStore& pages_;
  StreamOrder& order_;
  const Pauser& pauser_;
  Spiller& spiller_;
  const ActivityLog& activity_;
  std::uint64_t misses_unsampled_ = 0;  ///< Under the pool's lock.
};

}  // namespace torch_pool
