#pragma once

#include <map>

#include "offload/dropper.h"
#include "offload/mover.h"

namespace torch_pool {

/// Decides which movable tensors leave, and when anything on the host is fetched. Not thread-safe.
///
/// What is needed furthest ahead leaves first, and what is needed soonest is fetched as early as
/// room allows. A copy out starts as soon as the forecast says that it will be needed, but the
/// block is freed only when a request needs it. So a wrong forecast costs time and nothing else.
///
/// If tensors can be made again, the bus takes the dearest for as long as it keeps up with the
/// kernels. A request that needs more room than that has the cheapest dropped.
class Scheduler {
 public:
  Scheduler(Pool& pool, const Forecast& forecast, Inventory& inventory, Mover& mover,
            Dropper& dropper, const Tape& tape, const Costs& costs, const Means& means)
      : pool_(pool),
        forecast_(forecast),
        inventory_(inventory),
        mover_(mover),
        dropper_(dropper),
        tape_(tape),
        costs_(costs),
        means_(means) {}

  /// Whether operators go on the tape. Safe from any thread.
  [[nodiscard]] bool recomputes() const { return recomputes_.load(std::memory_order_relaxed); }
  void set_recomputes(bool recomputes) { recomputes_ = recomputes; }

  /// Call as the gate goes up.
  void start() {
    largest_ = {};
    next_staging_ = 0;
  }

  /// Call `unlist` before a tensor's state or forecast changes, and `list` after.
  void list(Tracked& tensor);
  void unlist(Tracked& tensor);
  /// These have gained or lost dependents, and so may be needed at another time.
  void note_dependents(std::vector<Tracked*> sources);

  /// Starts the copies that the coming events need. `stream` is the caller's.
  void look_ahead(Stream stream);
  /// Frees blocks until a request of `size` bytes fits, as far as it can.
  void make_room(Bytes size);
  /// Frees about `size` bytes, of tensors that are not needed within `gap` events. Returns how
  /// many.
  Bytes free_up(Bytes size, Forecast::Tick gap = OffloadTuning::kShortGap);
  /// Frees the memory for copies of fixed tensors that no call is using. False if there was none.
  bool drop_staged();
  /// Gives up copies that were made ahead, until one of `size` bytes can be staged.
  bool make_staging_room(Bytes size);

  /// A fixed tensor on the host needs a copy of this size.
  void note_staging(const Tracked& tensor, Bytes size);
  void close_step() { largest_ = {Largest{}, largest_.front()}; }
  /// The room that is kept for such copies.
  [[nodiscard]] Bytes reserve(Bytes usable) const;
  /// What would be live if nothing were offloaded.
  [[nodiscard]] Bytes need() const;

 private:
  /// Of the copies of fixed tensors.
  struct Largest {
    Bytes any = 0;
    Bytes exposed = 0;  ///< Such a copy cannot be made ahead, so the others leave room for it.
  };
  using Queue = std::map<std::pair<Forecast::Tick, std::uint64_t>, Tracked*>;

  /// How many more bytes fit beside that room, or less than zero.
  [[nodiscard]] std::int64_t spare() const;
  [[nodiscard]] Bytes rise(Forecast::Tick events) const {
    return surplus(forecast_.peak(events), need());
  }
  [[nodiscard]] Bytes largest(Bytes Largest::* kind) const {
    return std::max(largest_[0].*kind, largest_[1].*kind);
  }
  [[nodiscard]] Bytes play() const { return pool_.room().read().usable / kOffload.room_per_play; }
  [[nodiscard]] Forecast::Tick distance(const Tracked& tensor) const {
    return tensor.distance(forecast_.now());
  }
  /// The room to keep free beyond a request of `size`, for the climb to the step's peak. That takes
  /// the largest blocks, and pages would have to move if their room came free only then, in pieces.
  [[nodiscard]] Bytes room_for_climb(Bytes size);
  /// Whether releasing the next tensor would have the kernels wait for the bus.
  [[nodiscard]] bool is_bus_behind() const;
  [[nodiscard]] Tracked* furthest() const;
  [[nodiscard]] Tracked* soonest(Queue& queue);
  void send_ahead();
  void fetch_ahead();
  void stage_ahead(Stream stream);
  /// Makes the block for copies about as large as the room that is kept for it.
  void fit_staging(Stream stream);
  [[nodiscard]] bool send(Tracked& tensor);
  [[nodiscard]] Bytes release(Tracked& tensor);
  Bytes drop_copy(Tracked& tensor);
  // These return the bytes of the one tensor that they have dropped, if any.
  Bytes drop_cheap(Forecast::Tick gap) { return drop(1, gap); }
  Bytes drop_any(Forecast::Tick gap);
  Bytes drop(double highest_price, Forecast::Tick gap);
  Bytes note_dropped(Tracked& tensor);

  Pool& pool_;
  const Forecast& forecast_;
  Inventory& inventory_;
  Mover& mover_;
  Dropper& dropper_;
  const Tape& tape_;
  const Costs& costs_;
  const Means& means_;
  std::atomic<bool> recomputes_{false};
  // Each tensor that no call is using is in at most one of these, by the time of its next use.
  Queue resident_, unknown_;  ///< Movable, with a forecast and without.
  Queue leaving_;
  Queue away_, returning_;  ///< Without a copy, and with one.
  Queue demoted_, staged_;  ///< The same for fixed tensors.
  std::unordered_map<Tracked*, std::pair<Queue*, Queue::iterator>> listed_;
  std::uint64_t sends_ = 0;
  Forecast::Tick next_staging_ = 0;   ///< The pool had no room for that block, and is left alone.
  std::array<Largest, 2> largest_{};  ///< In this step, and in the last.
};

}  // namespace torch_pool
