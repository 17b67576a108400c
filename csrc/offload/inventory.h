#pragma once

#include <array>
#include <map>

#include "base/runtime.h"
#include "offload/call.h"
#include "offload/staging.h"
#include "offload/tuning.h"

namespace torch_pool {

/// Memory on the device that holds a copy of some bytes on the host. It is freed with this.
struct DeviceCopy {
  Address block{};
  Part part;
  Stream owner{};
  std::shared_ptr<Staging> staging;  ///< Null if it is a block of its own.
  std::shared_ptr<Event> arrived{};
  std::vector<Stream> waiting{};  ///< The streams whose later work follows that event.
};

struct Chain;
struct TapeEntry;

template <typename Item>
bool has(const std::vector<Item>& items, const std::type_identity_t<Item>& item) {
  return std::ranges::find(items, item) != items.end();
}
template <typename Item>
void add_once(std::vector<Item>& items, const std::type_identity_t<Item>& item) {
  if (!has(items, item)) items.push_back(item);
}

/// What offloading knows of one large tensor.
///
/// Note [Two kinds of tensor]. A *movable* one was computed by an operator while the gate was up,
/// and nobody has taken its address. It may be given another: on the host, and later on the device
/// again. Any other is *fixed*. Its address never changes, and always reads right. It leaves the
/// device by demotion, and an operator that only reads it may get a copy.
struct Tracked {
  enum class State : std::uint8_t {
    in_block,
    leaving,  ///< It is in its block, and `host_copy` has the same bytes or soon will.
    away,     ///< Its address is that of `host_copy`.
    dropped,  ///< Its address has no memory. See Note [The tape].
  };

  Address address{};
  Bytes size = 0;
  Stream owner{};
  std::uint64_t serial = 0;
  std::uint64_t ticket = 0;
  std::thread::id maker{};  ///< No thread's, if it is older than the gate.
  std::unique_ptr<Holder> holder{};
  State state = State::in_block;
  bool is_ordinary = false;  ///< See `FollowedBlocks::Facts`.
  bool is_movable = false;
  bool is_lasting = false;  ///< It is a weight, or the like: never movable, and an anchor.
  bool is_exposed = false;  ///< Its address is known to code that the gate does not see.
  bool is_in_graph = false;
  bool has_moved = false;
  bool is_gone = false;

  Bytes demoted = 0;  ///< The bytes of its block that are in host pages.
  Address host_copy{};
  std::shared_ptr<Event> sent{};  ///< While it is leaving.
  std::shared_ptr<DeviceCopy> copy{};
  std::shared_ptr<Event> ready{};  ///< The end of the copy that its address was last filled by.
  std::vector<Stream> streams{};   ///< Those that may have work on it. Each follows `ready`.
  Seconds sent_at{};               ///< When that copy to the host will end, by `Costs::now`.
  int calls = 0;                   ///< How many are under way.
  int calls_in_place = 0;

  std::shared_ptr<Value> value{};
  std::shared_ptr<Chain> chain{};          ///< While it is dropped.
  std::vector<Tracked*> dependents{};      ///< The dropped tensors that it is a source of,
  std::optional<Forecast::Tick> wanted{};  ///< and when the first of those is due.
  std::vector<Stream> replayed_on{};       ///< Where replays have read it, unknown to the program.
  Forecast::Tick remade = 0;

  Forecast::Key name = 0;
  Forecast::Key last_use = 0;
  Forecast::Key sampled_use = 0;  ///< An earlier one. If it comes again, the tensor is in a loop.
  Forecast::Tick born = 0;
  Forecast::Tick last = 0;
  Forecast::Tick last_write = 0;
  Forecast::Tick needed = 0;  ///< When it last had to be on the device, while it was movable.
  std::optional<Forecast::Next> next{};
  std::uint32_t uses = 0;
  bool is_trained = false;
  bool is_rewritten = false;  ///< After it was first filled.
  /// How often it would have crossed the bus, in this step and the last, had it been on the host.
  double crossings = 0, last_crossings = 0;

  [[nodiscard]] bool is_on_host() const { return state == State::away || demoted > 0; }
  [[nodiscard]] bool is_used_again() const { return wanted || (next && !next->is_free); }
  [[nodiscard]] Forecast::Tick due() const {
    const Forecast::Tick own = last + (next ? next->gap : 0);
    return wanted ? std::max(last, next && !next->is_free ? std::min(own, *wanted) : *wanted) : own;
  }
  /// With no forecast, or one that has not come true, it is as far ahead as the last use is behind.
  [[nodiscard]] Forecast::Tick distance(Forecast::Tick now) const {
    return due() > now ? due() - now : now - due();
  }
};

/// The large tensors of one device, and the sums of their sizes. Not thread-safe.
class Inventory {
 public:
  using Entry = std::shared_ptr<Tracked>;

  Inventory(Pool& pool, const Forecast& forecast) : pool_(pool), forecast_(forecast) {}

  /// Null if it is tracked already, or is not a kind of block that can leave.
  Tracked* add(Address block);
  void remove(Tracked& tensor);
  /// Its holder has moved to `address`, which is a block of the pool if `state` says so.
  void note_move(Tracked& tensor, Address address, Tracked::State state);
  [[nodiscard]] Entry around(Address address) const;
  [[nodiscard]] Entry entry(const Tracked& tensor) const { return by_address_.at(tensor.address); }
  [[nodiscard]] const std::map<Address, Entry>& all() const { return by_address_; }
  /// Those whose blocks were freed since the last call.
  [[nodiscard]] std::vector<Entry> take_freed();
  /// Each tensor that is added from now on, on any device, has at least this one.
  [[nodiscard]] static std::uint64_t next_serial() { return next_serial_; }

  void set_movable(Tracked& tensor, bool is_movable);
  /// The latest event needs it on the device.
  void note_needed(Tracked& tensor);
  /// Call once for each event, before `note_needed`.
  void begin_event() { recent_.at(forecast_.now() % recent_.size()) = 0; }
  /// The movable bytes that the latest events did not need.
  [[nodiscard]] Bytes idle_movable_bytes() const;
  [[nodiscard]] Bytes away_bytes() const { return away_; }
  [[nodiscard]] Bytes dropped_bytes() const { return dropped_; }

 private:
  void forget_needed(Tracked& tensor);
  void set_state(Tracked& tensor, Tracked::State state);

  Pool& pool_;
  const Forecast& forecast_;
  std::map<Address, Entry> by_address_;
  std::unordered_map<std::uint64_t, Entry> by_ticket_;
  static inline std::atomic<std::uint64_t> next_serial_{1};
  std::uint64_t tickets_ = 0;
  Bytes movable_ = 0;
  Bytes away_ = 0;
  Bytes dropped_ = 0;
  std::array<Bytes, OffloadTuning::kShortGap>
      recent_{};  ///< What each of the latest events needed.
};

}  // namespace torch_pool
