#pragma once

#include <functional>
#include <memory>
#include <optional>

#include "arena/observation.h"
#include "host/host_heap.h"
#include "host/room.h"
#include "pool/followed_blocks.h"
#include "pool/headroom.h"
#include "pool/miss_path.h"
#include "pool/private_pools.h"

namespace torch_pool {

/// All the memory of one device. Safe from any thread. `docs/design.md` explains the algorithm.
///
/// It owns the parts and serves hits, and passes everything else to the part whose job that is. A
/// method that throws leaves every live block where it was.
class Pool {
 public:
  explicit Pool(std::shared_ptr<Driver> driver, const Settings& settings = {}, Hooks hooks = {});
  Pool(const Pool&) = delete;
  Pool& operator=(const Pool&) = delete;
  /// Waits for the device, and gives everything back, live or not.
  ~Pool();

  [[nodiscard]] Driver& driver() const { return *driver_; }
  [[nodiscard]] const std::shared_ptr<Driver>& shared_driver() const { return driver_; }

  // Blocks

  /// Throws `OutOfMemory`.
  [[nodiscard]] Receipt allocate(const Request& request);
  /// The size of the free block that a request would hit, or `kUnlimited` if it would miss.
  [[nodiscard]] Bytes size_of_hit(const Request& request) {
    const ArenaLock lock = arena_.lock();
    const Block* block = find_hit(lock, request, largest_request_);
    return block != nullptr ? block->size : kUnlimited;
  }
  /// Allocates at an address that is free in the request's pool, or throws `Error`.
  [[nodiscard]] Receipt allocate_at(Address address, const Request& request);
  /// Empty unless `address` is a live block of this pool. Never waits, and never throws.
  std::optional<Receipt> free(Address address, const Origin* origin = nullptr);
  /// Notes that a stream of `device` uses a block too. False unless the block is live here.
  bool record_stream(Address address, StreamCalls& device, Stream stream);
  /// The same for a view, which may start anywhere in a block. It leaves private pools alone.
  void record_stream_within(Address address, StreamCalls& device, Stream stream);
  /// Whether `address` is in a live block.
  [[nodiscard]] bool owns(Address address) {
    return arena_.lock()->live_block_around(address) != nullptr;
  }
  /// Whether a live block of a private pool starts there.
  [[nodiscard]] bool is_private(Address address) {
    const ArenaLock lock = arena_.lock();
    const Block* block = lock->live().find(address);
    return block != nullptr && !area_of(*block).space.is_eager();
  }
  /// The backed addresses in a row around a live block. Empty if `address` is not in one.
  [[nodiscard]] std::optional<Range> segment_around(Address address);
  /// Throws `PauseError` if the block around `address` is paused.
  void require_present(Address address);
  /// Whether a pause has left no memory behind that block, behind a private pool, or anywhere.
  [[nodiscard]] bool is_unreadable(Address address);
  [[nodiscard]] bool is_unreadable(const PoolId& id);
  [[nodiscard]] bool has_unreadable() { return pause_.is_unreadable(arena_.lock()); }

  /// While this is on, every request goes the way of a miss, and so past `Hooks::await_turn`.
  void divert_hits(bool diverts);

  // Settings and limits

  [[nodiscard]] Settings settings() { return settings_(arena_.lock()); }
  /// Changes some settings and lowers the reservations by `unreserved`, both or neither. Then it
  /// gives back idle memory that a lower budget leaves no room for. Throws `Error` for a budget
  /// below what stays reserved. `change` runs under the lock.
  void configure(const std::function<void(Settings&)>& change, const Caller& caller = {},
                 Bytes unreserved = 0);
  void prepare_on_next_miss() { miss_path_.prepare_on_next_miss(); }
  /// Raises the floor on the bytes held, all at once or not at all. Throws `OutOfMemory`.
  void reserve(Bytes size, const Caller& caller = {}) { miss_path_.reserve(size, caller); }
  /// Lowers the floor. The memory goes back at the next trim.
  void unreserve(Bytes size) { arena_.lock()->budget().unreserve(size); }
  /// Counts what an earlier allocator holds on this device against the budget.
  void set_inherited(Bytes size) { arena_.lock()->budget().set_inherited(size); }

  // Giving memory back

  /// Returns idle memory to the device: all of it, or that of one released private pool.
  void trim(const Caller& caller, const PoolId& only = kMainPool);
  /// Returns idle device memory alone, and leaves no mark in a trace. Returns how many bytes.
  Bytes release_idle(const Caller& caller = {});
  /// Gives back the idle memory that the budget leaves no room for.
  void shrink_to_budget(const Caller& caller) { reclaimer_.shrink_to_limit(caller); }
  bool repay_headroom() { return headroom_.repay(); }
  bool watch_kept_headroom() { return headroom_.watch_for_quiet(); }
  bool tidy_spill() { return spill_.tidy(); }

  // Leaving the device. These swap pages inside `Hooks::while_untouched`, or else in `demotion()`.

  Bytes unspill(const Caller& caller = {});
  PauseReport pause(Tag tag, Contents contents, const Caller& caller = {});
  /// Returns the bytes that it needed. If it does not fit, it is tried again for as long as `wait`
  /// returns true. Throws `PauseError` or `OutOfMemory`.
  Bytes resume(Tag tag, const Caller& caller = {}, const std::function<bool()>& wait = {});
  /// How many have been asked for.
  [[nodiscard]] std::uint64_t pauses() const { return pauses_; }
  void release_pause_memory() { pause_.release_memory(); }

  // For offloading

  [[nodiscard]] Means means() { return miss_path_.means(arena_.lock()); }
  /// While this is on, `Offloading` hears of each large request.
  void report_requests(bool reports);
  [[nodiscard]] std::optional<Address> try_allocate(Bytes size, Stream stream, bool may_spill) {
    return miss_path_.try_allocate(size, stream, may_spill);
  }
  [[nodiscard]] Demotion& demotion() { return demotion_; }
  [[nodiscard]] FollowedBlocks& followed_blocks() { return followed_blocks_; }
  [[nodiscard]] HostHeap& host_heap() { return host_heap_; }
  [[nodiscard]] Room& room() { return room_; }
  [[nodiscard]] const Captures& captures() const { return order_.captures; }

  // Streams, graphs, other devices and other processes

  /// Waits for the device and its peers. False, at once, during a capture.
  [[nodiscard]] bool synchronize();
  /// The same during a capture too, but no memory comes free by it.
  void wait_for_devices() { order_.timeline.wait_for_devices(); }
  /// Whether a capture that PyTorch has announced is under way.
  [[nodiscard]] bool is_capturing();
  [[nodiscard]] PrivatePools& private_pools() { return private_pools_; }
  /// Closes a route of `private_pools`, and gives back headroom that a capture has held up.
  void end_route(const PoolId& id, std::optional<Stream> current = std::nullopt);
  /// Whether an allocation could join a region without its thread being in one. Takes no lock.
  [[nodiscard]] bool routes_into_region() { return arena_.routes_into_region(); }
  /// Lets the device of `peer` use this pool's pages, now and after every move.
  void grant_to(const Pool& peer);
  [[nodiscard]] Exports& exports() { return exports_; }
  /// Gives this device and its peers access to mappings of another process's pages.
  void add_guest(Range range) { pages_.mapper.add_guest(range); }
  void remove_guest(Range range) { pages_.mapper.remove_guest(range); }

  // Looking inside

  [[nodiscard]] Stats stats() { return inspector_.stats(); }
  /// Takes back finished frees and measures stranded bytes first.
  [[nodiscard]] Stats survey();
  [[nodiscard]] Bytes live_bytes() { return arena_.lock()->ledger().live(); }
  [[nodiscard]] Account account() { return inspector_.account(); }
  [[nodiscard]] Totals totals() { return inspector_.totals(); }
  [[nodiscard]] Bytes largest_request(Stream stream) { return inspector_.largest_request(stream); }
  /// Of one private pool or, by default, of everything.
  [[nodiscard]] Snapshot snapshot(const PoolId& only = kMainPool, bool with_history = true) {
    return inspector_.snapshot(only, with_history);
  }
  [[nodiscard]] bool has_ever_mapped() const { return grower_.paging_has_worked(); }
  [[nodiscard]] MoveCause move_cause() { return planner_(arena_.lock()).move_cause(); }
  [[nodiscard]] Observation& observation() { return observation_; }
  void check_invariants() { inspector_.check_invariants(); }

 private:
  /// What a free leaves to do without the lock.
  struct Chores {
    Block* pending = nullptr;
    bool spilled = false;
    bool repays = false;
  };

  [[nodiscard]] Block* find_hit(const ArenaLock& lock, const Request& request, Bytes largest);
  [[gnu::noinline]] Receipt allocate_after_miss(const Request& request);
  [[nodiscard]] Receipt serve(const Request& request);
  void choose_largest_hit(const ArenaLock& lock);
  [[gnu::noinline]] void do_chores(const Chores& chores);
  void note_use(const ArenaLock& lock, Block& block, StreamCalls& device, Stream stream);
  void apply(const ArenaLock& lock, const Settings& settings);
  void forget_idle_streams(const ArenaLock& lock);
  void release_idle_host_memory(const Caller& caller);

  // Each part uses only those above it.
  std::shared_ptr<Driver> driver_;
  const Bytes largest_request_ = driver_->traits().address_budget;
  std::atomic<bool> diverts_hits_{false};
  std::atomic<bool> reports_requests_{false};
  std::atomic<Bytes> largest_hit_{largest_request_};  ///< It follows from those three.
  Hooks hooks_;
  ActivityLog activity_;
  StreamOrder order_{driver_, activity_};
  PageStore pages_{*driver_, activity_};
  SharedArena arena_{driver_->traits(), order_, pages_.grants};
  Observation observation_{arena_, activity_};
  UnderLock<Planner> planner_{*arena_.lock(), driver_->traits(), order_.timeline};
  Grower grower_{arena_, pages_, order_, *driver_, planner_, activity_};
  Reclaimer reclaimer_{arena_, pages_, order_, *driver_, activity_};
  HostCache host_cache_{pages_};
  PageSwap swap_{arena_, pages_, order_, grower_, reclaimer_};
  Spill spill_{arena_, pages_, order_, planner_, grower_, reclaimer_, hooks_.warn};
  Demotion demotion_{arena_, pages_, order_, planner_, reclaimer_, host_cache_, swap_};
  Pause pause_{arena_,      pages_,  driver_,
               planner_,    grower_, reclaimer_,
               host_cache_, swap_,   hooks_.while_untouched};
  HostHeap host_heap_{arena_, pages_, host_cache_, *driver_};
  Room room_{arena_, *driver_};
  FollowedBlocks followed_blocks_{arena_};
  Headroom headroom_{arena_, order_, reclaimer_};
  PrivatePools private_pools_{arena_, order_, reclaimer_};
  Exports exports_{arena_, pages_, *driver_};
  Inspector inspector_{arena_, pages_, order_, pause_};
  UnderLock<Settings> settings_;
  std::atomic<std::uint64_t> pauses_{0};
  MissPath miss_path_{arena_,    pages_, order_,   planner_,   grower_,   reclaimer_, spill_,
                      demotion_, pause_, exports_, inspector_, settings_, hooks_};
};

}  // namespace torch_pool
