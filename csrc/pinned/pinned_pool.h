#pragma once

#include <functional>
#include <map>

#include "base/address_table.h"
#include "base/spin_lock.h"
#include "driver/pinned_buffer.h"
#include "heap/heap.h"
#include "pinned/graph_holds.h"
#include "pool/pending_frees.h"
#include "pool/snapshot.h"

namespace torch_pool {

/// How long some kind of driver call has taken, in microseconds.
struct Durations {
  std::int64_t total = 0;
  std::int64_t count = 0;
  std::int64_t longest = 0;
  std::int64_t shortest = 0;
};

struct PinnedStats {
  Tally active_blocks;  ///< Handed out, or not yet free for reuse.
  Tally active_bytes;
  Tally segments;
  Tally held_bytes;
  Durations pinning;
  Durations unpinning;
};

/// Page-locked host memory for every device of a process. Safe from any thread.
///
/// A copy may not cross from one pinned range into the next, so each segment is as large as the
/// request that it was made for, and the heap splits it for later ones.
class PinnedPool {
 public:
  /// They run without the lock, and never on a hit outside a capture.
  struct Surroundings {
    std::function<std::shared_ptr<Driver>()> driver;  ///< Any that has a context, or should.
    std::function<Use()> current_stream;
  };

  explicit PinnedPool(Surroundings surroundings) : surroundings_(std::move(surroundings)) {}

  /// Throws `Exhausted`.
  [[nodiscard]] Address allocate(Bytes size, const Origin* origin = nullptr);
  /// False unless `address` is a live block. Never waits.
  bool free(Address address, const Origin* origin = nullptr);
  /// Notes that a queued copy uses the live block around `address`. False if there is none.
  bool record_use(Address address, const Use& use);
  /// Unpins the segments that hold nothing.
  void trim();

  /// The capture of a graph that belongs to pool `id`, on the current stream.
  void begin_capture(const PoolId& id);
  void end_capture(const PoolId& id);
  /// One graph of that pool is gone.
  void release_graph(const PoolId& id);

  [[nodiscard]] PinnedStats stats();
  void reset_peaks();
  void reset_totals();
  void configure_history(const HistoryOptions& options, bool clear);
  [[nodiscard]] std::vector<Record> history();
  [[nodiscard]] std::vector<BlockView> blocks();

 private:
  using Lock = std::unique_lock<SpinLock>;

  [[nodiscard]] Heap& heap_for(Bytes size) {
    return heaps_[static_cast<std::size_t>(size_class_of(size))];
  }
  [[nodiscard]] Block* live_block_around(Address address) const;
  [[nodiscard]] Block& serve_miss(Lock& lock, Heap& heap, Bytes size);
  [[nodiscard]] Block& add_segment(Lock& lock, Heap& heap, Bytes size);
  void collect_pending();
  void make_free(Block& block);
  [[nodiscard]] static std::vector<Block*> idle_segments(const Heap& heap);
  void release(Block& segment);
  void log(Action action, Range range, const Origin* origin = nullptr);

  SpinLock mutex_;
  std::array<Heap, 2> heaps_;
  AddressTable<Block> live_;
  PinnedStats stats_;
  Bytes peak_active_ = 0;  ///< Since the last trim.
  PendingFrees pending_;
  GraphHolds graphs_;
  History history_;
  Surroundings surroundings_;
  std::map<Address, std::unique_ptr<PinnedBuffer>> segments_;
};

}  // namespace torch_pool
