#pragma once

#include <functional>
#include <map>

#include "arena/snapshot.h"
#include "base/address_table.h"
#include "base/spin_lock.h"
#include "driver/pinned_buffer.h"
#include "order/pending_frees.h"
#include "pinned/graph_holds.h"
#include "pinned/pinned_heaps.h"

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
/// Unpinning waits for the device, so only `trim` does it, and a request that the host has no room
/// for. No driver call is made under its lock.
class PinnedPool {
 public:
  /// They run without the lock, and never on a hit outside a capture.
  struct Surroundings {
    std::function<std::shared_ptr<PinCalls>()> driver;  ///< Any that has a context, or should.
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

  struct Order {
    Bytes requested = 0;
    Bytes size = 0;
    const Origin* origin = nullptr;
  };

  // These take the lock themselves.
  [[nodiscard]] Block& serve_miss(const Order& order);
  [[nodiscard]] Block& add_segment(Bytes size, const Order& order);
  void collect_pending();
  void take_back_from_graphs();
  [[nodiscard]] static bool is_captured(const Use& use);

  // These need it.
  Block& hand_out(Block& block, const Order& order);
  void make_free(Block& block);
  void log(Action action, Range range, const Origin* origin = nullptr);

  SpinLock mutex_;
  PinnedHeaps heaps_;
  AddressTable<Block> live_;
  PinnedStats stats_;
  PendingFrees pending_;
  GraphHolds graphs_;
  History history_;
  Surroundings surroundings_;
  std::map<Address, std::unique_ptr<PinnedBuffer>> segments_;
};

}  // namespace torch_pool
