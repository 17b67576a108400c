#pragma once

#include <chrono>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "base/address_table.h"
#include "base/spin_lock.h"
#include "pool/backing_plan.h"
#include "pool/journal.h"
#include "pool/out_of_memory.h"
#include "pool/page_table.h"
#include "pool/pending_frees.h"
#include "pool/routes.h"
#include "pool/settings.h"
#include "pool/slack.h"
#include "pool/snapshot.h"
#include "pool/timeline.h"

namespace torch_pool {

/// Who is calling: their current stream and, while a history is kept, their origin.
struct Caller {
  Stream stream{};
  const Origin* origin = nullptr;
};

struct Request {
  Bytes size = 0;
  Caller caller{};
  Backing backing = Backing::paged;
  Tag region = nullptr;
};

/// A block that was just allocated or freed, and the pool's totals afterwards.
struct Receipt {
  Range block;
  Bytes live = 0;
  Bytes held = 0;
};

/// Tries to make room. True if the request is worth trying again.
using Remedy = std::function<bool(const Shortage&)>;

/// Foreign code. It runs without the pool's lock, and may call the pool.
struct Hooks {
  std::function<void(const std::string&)> warn{};
  /// Frees the blocks that other processes have let go of.
  std::function<void()> collect_shared{};
  /// Runs on the first miss after `prepare_on_next_miss`, and on later ones until it succeeds.
  std::function<void()> prepare{};
  /// Called when a request cannot be met. Its result is asked for remedies until it says no.
  std::function<Remedy()> recover{};

  // These two run under the lock, so they must be brief and leave the pool alone.
  std::function<void(const Shortage&)> failed{};
  /// Asks for `repay_headroom` and `tidy_spill` to be called soon.
  std::function<void()> wants_tidying{};
};

/// The bytes in use from `low` up to, but not including, `high`.
struct Band {
  Bytes low = 0;
  Bytes high = kUnlimited;
};

/// The layout of a private pool, to return to later.
struct Checkpoint {
  PoolId pool;
  std::vector<SegmentView> segments;
};

struct Restored {
  std::vector<Address> freed;
  std::vector<Address> allocated;
};

/// A live block as another process needs to know it.
struct Share {
  std::uint64_t serial = 0;
  Range block;
  Range memory;               ///< The whole pages, or the segment, under the block.
  std::string segment_token;  ///< Empty for pages.
};

struct ExportedPage {
  Bytes size = 0;
  Descriptor descriptor;
};

enum class Contents : std::uint8_t { keep, discard };

struct PauseReport {
  Bytes released = 0;
  Bytes unmovable = 0;  ///< In use in plain segments, which cannot be paused.
};

/// All the memory of one device. Safe from any thread. `docs/design.md` explains the algorithm.
///
/// A method that throws leaves every block and page where it was. The methods are defined in
/// `pool*.cpp`, one file for each heading below.
class Pool {
 public:
  explicit Pool(std::shared_ptr<Driver> driver, const Settings& settings = {}, Hooks hooks = {});
  Pool(const Pool&) = delete;
  Pool& operator=(const Pool&) = delete;
  /// Waits for the device, and gives everything back, live or not.
  ~Pool();

  [[nodiscard]] Driver& driver() const { return *driver_; }
  [[nodiscard]] const std::shared_ptr<Driver>& shared_driver() const { return driver_; }

  // Hits: pool.cpp

  /// Throws `OutOfMemory`.
  [[nodiscard]] Receipt allocate(const Request& request);
  /// Allocates at an address that is free in the request's pool, or throws `Error`.
  [[nodiscard]] Receipt allocate_at(Address address, const Request& request);
  /// Empty unless `address` is a live block of this pool. Never waits, and never throws.
  std::optional<Receipt> free(Address address, const Origin* origin = nullptr);
  /// Notes that a stream of `device` uses a block too. False unless the block is live here.
  bool record_stream(Address address, Driver& device, Stream stream);
  /// The same for a view, which may start anywhere in a block. It leaves private pools alone.
  void record_stream_within(Address address, Driver& device, Stream stream);

  // Settings, the budget, reservations and headroom: pool_limits.cpp

  [[nodiscard]] Settings settings();
  /// Changes some settings, and gives back idle memory that a lower budget leaves no room for.
  /// Throws `Error` for a budget below what is reserved. `change` runs under the lock.
  void configure(const std::function<void(Settings&)>& change, const Caller& caller = {});
  void prepare_on_next_miss();
  /// Raises the floor on the bytes held, all at once or not at all. Throws `OutOfMemory`.
  void reserve(Bytes size, const Caller& caller = {});
  /// Lowers the floor. The memory goes back at the next trim.
  void unreserve(Bytes size);
  /// Releases borrowed headroom that is idle by now. True if more may be, once a fence passes.
  bool repay_headroom();

  // Giving memory back: pool_trim.cpp

  /// Returns idle memory to the device: all of it, or that of one released private pool.
  void trim(const Caller& caller, const PoolId& only = kMainPool);
  /// Waits for the device and its peers. False, at once, if that would destroy a capture.
  [[nodiscard]] bool synchronize();

  // Host pages: pool_spill.cpp

  /// Replaces host pages with device pages, as far as there is room. Returns the bytes moved.
  /// Nothing may use a spilled block meanwhile.
  Bytes unspill(const Caller& caller = {});
  /// Releases idle host pages once a spike is over. True if more may go later.
  bool tidy_spill();

  // Pausing: pool_pause.cpp

  /// Releases the pages of a region or, with no tag, all of them. Blocks keep their addresses.
  /// Throws `PauseError`, or `Exhausted` if the host cannot keep the contents.
  PauseReport pause(Tag tag, Contents contents, const Caller& caller = {});
  /// Returns the bytes that it took from the device. Throws `PauseError` or `OutOfMemory`.
  Bytes resume(Tag tag, const Caller& caller = {});
  void release_stash_buffers();
  /// Throws `PauseError` if a kernel would fault on the block around `address`.
  void require_present(Address address);

  // Private pools: pool_private.cpp

  void retain_pool(const PoolId& id, std::shared_ptr<SegmentSource> source = nullptr);
  /// Does nothing for a pool that is unknown or released already.
  void release_pool(const PoolId& id);
  [[nodiscard]] int pool_references(const PoolId& id);
  void set_lends_on_oom(const PoolId& id, bool lends);
  void set_whole_segments(const PoolId& id);
  /// Retains the pool, and sends it the allocations that `filter` accepts. A pool that has no
  /// pages yet joins the region of `tag`.
  void begin_route(const PoolId& id, Routes::Filter filter, Stream current, Tag tag = nullptr);
  void end_route(const PoolId& id);
  /// Tells the pool that `stream` has begun or ended a capture.
  void note_capture(Stream stream);
  /// Whether a capture that the pool knows of is under way.
  [[nodiscard]] bool is_capturing();
  [[nodiscard]] std::vector<Address> live_addresses(const PoolId& id);
  [[nodiscard]] Checkpoint checkpoint(const PoolId& id, const Caller& caller);
  /// Frees every block of the pool, then makes those of the checkpoint live again.
  Restored restore(const Checkpoint& checkpoint, const Caller& caller);

  // Other devices and processes: pool_sharing.cpp

  /// Lets the device of `peer` use this pool's pages, now and after every move.
  void grant_to(const Pool& peer);
  /// Empty unless a live block of this pool contains `address`.
  [[nodiscard]] std::optional<Share> share(Address address);
  /// Up to `count` pages of a share, from `offset` in its memory. Throws if it has been freed.
  [[nodiscard]] std::vector<ExportedPage> export_pages(Address block, std::uint64_t serial,
                                                       Bytes offset, std::size_t count);
  /// Gives this device and its peers access to mappings of another process's pages.
  void add_guest(Range range);
  /// Waits until those devices are done with the mappings, or throws `DriverError`.
  void remove_guest(Range range);

  // Looking inside: pool_inspect.cpp

  /// Makes no driver call. The pending and stranded bytes may be out of date.
  [[nodiscard]] Stats stats();
  /// Takes back finished frees and measures stranded bytes first.
  [[nodiscard]] Stats survey();
  /// Where the device's memory is.
  [[nodiscard]] Account account();
  /// The most bytes that were live since the last call, and the bytes live now.
  [[nodiscard]] std::pair<Bytes, Bytes> take_recent_peak();
  /// Calls `watcher` under the lock with the bytes live or pending: now, and whenever they leave
  /// the band that it last returned. An empty function stops that.
  void watch(std::function<Band(Bytes)> watcher);
  void reset_peaks();
  void reset_totals();
  /// The largest request that `stream` could be given without any wait.
  [[nodiscard]] Bytes largest_request(Stream stream);
  /// The backed addresses in a row around a live block. Empty if `address` is not in one.
  [[nodiscard]] std::optional<Range> segment_around(Address address);
  [[nodiscard]] std::shared_ptr<void> stack_at(Address address);
  void configure_history(const HistoryOptions& options, bool clear);
  /// Tells `journal` of the blocks that are live, and of every change. Returns the one it replaces.
  std::shared_ptr<Journal> exchange_journal(std::shared_ptr<Journal> journal);
  void mark_step();
  void attach_tracker(History::Tracker tracker);
  /// Adds a note about a live block to the history. False if there is no such block.
  bool annotate(Address address, const Origin& origin);
  /// Of one private pool or, by default, of everything.
  [[nodiscard]] Snapshot snapshot(const PoolId& only = kMainPool, bool with_history = true);
  /// Recounts from the blocks, so that a drifting counter cannot vouch for itself. Linear time.
  void check_invariants();

 private:
  using Lock = std::unique_lock<SpinLock>;

  enum class Ability : std::uint8_t { unknown, present, missing };

  /// Once the event has passed, all that a pause saves from below the address is on the host.
  struct CopiedUpTo {
    Address address{};
    std::shared_ptr<Event> event;
  };

  /// A request that no free block of its stream could serve.
  struct Miss {
    Lock& lock;
    std::shared_ptr<Space> space;  ///< Keeps the area alive while the lock is dropped.
    Area* area = nullptr;
    Bytes size = 0;
    Caller caller;
    bool capturing = false;  ///< The asking stream is, whether PyTorch said so or not.
    bool at_limit = false;
    Epoch will_wait_for = 0;  ///< The stream waits for this fence if that meets the request.
  };

  // pool.cpp
  [[nodiscard]] Area& area_for(const Request& request, Bytes size);
  Receipt hand_out(Block& block, Bytes requested, const Origin* origin);
  void retire(Block& block, const Origin* origin);
  [[gnu::noinline]] void retire_with_notes(Block& block, const Origin* origin);
  void make_free(Block& block);
  void finish_pending(Block& block);
  [[gnu::noinline]] void log(Action action, const Block& block, const Origin* origin);
  [[gnu::noinline]] void log(Action action, Range range, const Area& area, const Caller& caller);
  void note_use(Block& block, Driver& device, Stream stream);
  void add_held(const Area& area, Bytes size, Place place = Place::device);
  void remove_held(const Area& area, Bytes size, Place place = Place::device);
  void count_gained(const Area& area, Bytes size);
  void count_released(const Area& area, Bytes size);
  [[nodiscard]] Block* live_block_around(Address address) const;

  // Misses, and what to do at the limit: pool_miss.cpp
  [[nodiscard, gnu::noinline]] Receipt allocate_on_miss(Lock& lock, Area& area, Bytes size,
                                                        const Request& request);
  [[nodiscard]] Block& serve_miss(Miss& miss);
  void collect_shared(Lock& lock) const;
  void warn(Lock& lock, const std::string& message) const;
  [[nodiscard]] Block* with_fallback(Miss& miss, Block* (Pool::*serve_with)(Miss&));
  [[nodiscard]] Block* serve(Miss& miss);
  [[nodiscard]] Block* serve_at_limit(Miss& miss);
  [[nodiscard]] Block* serve_behind_waits(Miss& miss);
  [[nodiscard]] Block* borrow(const Miss& miss);
  void fall_back_to_plain(Miss& miss, const std::string& reason);
  void catch_up(const Miss& miss, Need need);
  void collect_pending(Need need);
  [[nodiscard]] bool could_use_fence(const Miss& miss) const;
  bool wait_for_oldest_pending(const Miss& miss, Need need);
  [[nodiscard]] Reach reach_of(const Miss& miss) const;
  [[noreturn, gnu::noinline]] void fail(Bytes size, const Caller& caller, bool may_spill = false);

  // pool_limits.cpp
  void apply(const Settings& settings);
  void shrink_to_limit(Lock& lock, const Caller& caller);
  [[nodiscard]] Block* add_reserved(Miss& miss);
  /// The bytes that must be held: the reservations, less what is paused.
  [[nodiscard]] Bytes floor() const { return floor_ - floor_lent_; }
  [[nodiscard]] Bytes reservable_bytes() const;
  [[nodiscard]] Bytes addresses_left() const;
  [[nodiscard]] Bytes room();
  [[nodiscard]] Bytes room_under_limit() const;
  [[nodiscard]] Bytes room_for(const Miss& miss, Bytes wanted);
  void note_growth(const Miss& miss, Bytes size);
  [[gnu::noinline]] void start_repaying(Stream stream);
  void release_owed_pages();

  // Getting memory: pool_growth.cpp
  [[nodiscard]] Block* try_serve(Miss& miss);
  bool join_across_streams(const Reach& reach);
  [[nodiscard]] Block* add_segment(Miss& miss);
  [[nodiscard]] Block* add_pages(Miss& miss, std::optional<Run> run);
  [[nodiscard]] std::optional<Run> clean_hole(Area& area, Bytes size);
  [[nodiscard]] static Bytes margin_for(const PlanLimits& limits);
  [[nodiscard]] std::optional<Run> add_addresses(Area& area, Bytes size);
  [[nodiscard]] Block* carry_out(const BackingPlan& plan, const Run& run, const Miss& miss);
  [[nodiscard]] PlanLimits limits_for(const Miss& miss);
  [[nodiscard]] Bytes allowance_for(const Miss& miss);
  [[nodiscard]] Slack::Point point_of(const Miss& miss) const;
  [[nodiscard]] std::vector<Block*> donors_for(const Miss& miss) const;

  // pool_trim.cpp
  [[nodiscard]] std::vector<Area*> unpinned_areas(std::optional<Backing> backing,
                                                  const PoolId& only = kMainPool) const;
  [[nodiscard]] bool has_memory_to_reclaim(const PoolId& only) const;
  bool drain(Lock& lock, Stream asking, Need need);
  void release_idle(Lock& lock, const Caller& caller, const PoolId& only, Need need);
  void release_idle_pages(const Caller& caller, const PoolId& only);
  void join_clean_neighbours(Stream stream, const PoolId& only);
  void release_pages(const PoolId& only, Bytes most, const Caller& caller,
                     Place place = Place::device);
  void release_segments(Lock& lock, const Caller& caller, const PoolId& only, Need need);
  void release_addresses(Area& area);
  [[nodiscard]] std::vector<std::shared_ptr<Space>> take_empty_pools();

  // pool_spill.cpp
  [[nodiscard]] bool can_spill() const {
    return spill_limit_ > 0 && host_pages_ == Ability::present;
  }
  void probe_host_pages(Lock& lock);
  [[nodiscard]] Block* serve_spilled(const Miss& failed);
  [[nodiscard]] Block* add_block(const Miss& miss, const PlanLimits& limits);
  void announce_spill(Lock& lock, Address block);
  [[nodiscard]] Bytes idle_host_bytes() const;
  void sample_spilled();
  [[gnu::noinline]] void note_spilled_free(Stream stream);
  void release_host_pages(const Caller& caller);
  [[nodiscard]] bool move_to_device(const Miss& miss, Range home);

  // pool_pause.cpp
  [[gnu::noinline]] static void require_running(const Space& space);
  [[nodiscard, gnu::noinline]] Space& region(Tag tag);
  [[nodiscard]] std::vector<Space*> spaces_of(Tag tag, bool paused);
  void quiesce(Lock& lock, Stream asking, const std::string& verb);
  [[nodiscard]] Stream copy_stream() const { return copy_stream_.value_or(Stream{}); }
  [[nodiscard]] std::deque<CopiedUpTo> start_saving(const std::vector<Saved>& saved);
  void give_up_pages(Stash& stash, const std::map<Address, Stash::Page>& pages,
                     std::deque<CopiedUpTo>& progress);
  void forget_idle_pages(Space& space, const Caller& caller);
  [[nodiscard]] bool bring_back(const std::vector<Space*>& spaces);
  [[nodiscard]] bool refill(const Stash& stash);

  // pool_private.cpp
  Space& retain(const PoolId& id);
  [[nodiscard]] Space& private_pool(const PoolId& id) const;
  void settle(Lock& lock, const Space& space, Stream asking);

  // pool_inspect.cpp
  [[nodiscard]] Bytes backed_bytes() const;
  [[nodiscard]] Bytes idle_bytes(const Area& area) const;
  [[nodiscard]] Account take_account();
  [[nodiscard]] Shortage shortage_of(Bytes requested);
  void add_details(Shortage& shortage);
  void sample_stranded();
  void sample_splits();
  void check_pages() const;

  SpinLock mutex_;
  std::shared_ptr<Driver> driver_;
  const DeviceTraits traits_;
  Space* main_ = nullptr;
  Space* spill_ = nullptr;
  bool paging_ = false;
  AddressTable<Block> live_;
  Stats stats_;
  Bytes recent_peak_ = 0;
  Band band_;
  Bytes owed_ = 0;  ///< Headroom that tensors have borrowed.
  std::shared_ptr<Journal> journal_;
  History history_;
  Routes routes_;
  std::shared_ptr<CaptureGate> gate_ = std::make_shared<CaptureGate>();
  Timeline timeline_;
  PendingFrees pending_;
  PageTable pages_;
  std::map<PoolId, std::shared_ptr<Space>> spaces_;
  std::map<Tag, Space*> regions_;
  StashBuffers stash_buffers_{driver_};
  std::optional<Stream> copy_stream_;
  std::map<Address, Bytes> guests_;
  Slack slack_;
  Settings settings_;
  Hooks hooks_;
  std::function<Band(Bytes)> watcher_;
  Bytes limit_ = kUnlimited;
  Bytes floor_ = 0;
  Bytes floor_lent_ = 0;  ///< To paused spaces, in all.
  Bytes spill_limit_ = 0;
  std::chrono::steady_clock::time_point last_spill_;
  Bytes headroom_ = 0;
  Bytes credit_ = 0;  ///< May be created without asking the device how much is free.
  Bytes addresses_reserved_ = 0;
  Bytes segments_on_order_ = 0;
  std::uint64_t segments_made_ = 0;
  std::uint64_t shares_ = 0;
  Ability host_pages_ = Ability::unknown;
  bool spill_announced_ = false;
  bool wants_preparing_ = false;
  bool paging_proven_ = false;
  bool paging_broken_ = false;
};

}  // namespace torch_pool
