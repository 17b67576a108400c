#pragma once

#include "host/demotion.h"
#include "pool/exports.h"
#include "pool/hooks.h"
#include "pool/inspector.h"
#include "pool/move_cost.h"

namespace torch_pool {

/// Sees a need for memory through to its end: an allocation that missed, a reservation or a resume.
/// It is the only part that runs the hooks.
///
/// `miss_path.cpp` has the list of remedies, and those that look beyond the pool.
/// `own_remedies.cpp` has the pool's own.
class MissPath {
 public:
  MissPath(SharedArena& arena, PageStore& pages, StreamOrder& order, UnderLock<Planner>& planner,
           Grower& grower, Reclaimer& reclaimer, Spill& spill, Demotion& demotion, Pause& pause,
           Exports& exports, Inspector& inspector, UnderLock<Settings>& settings,
           const Hooks& hooks)
      : arena_(arena),
        pages_(pages),
        order_(order),
        planner_(planner),
        grower_(grower),
        reclaimer_(reclaimer),
        spill_(spill),
        demotion_(demotion),
        pause_(pause),
        exports_(exports),
        inspector_(inspector),
        settings_(settings),
        hooks_(hooks) {}

  /// These three throw `OutOfMemory`.
  [[nodiscard, gnu::noinline]] Receipt allocate(const Request& request);
  void reserve(Bytes size, const Caller& caller);
  Bytes resume(Tag tag, const Caller& caller);

  /// For offloading's own copies: a block of the main pool, for which no hook runs.
  [[nodiscard]] std::optional<Address> try_allocate(Bytes size, Stream stream, bool may_spill);
  [[nodiscard]] Means means(const ArenaLock& lock);
  /// With `offload`, moves what is held beyond the budget to the host. True if it moved anything.
  bool shed_to_limit(const Caller& caller);
  void prepare_on_next_miss() { wants_preparing_ = static_cast<bool>(hooks_.prepare); }
  /// Frees the blocks that other processes have let go of.
  void collect_shared() const;

 private:
  enum class Outcome : std::uint8_t {
    served,
    next,   ///< It did not help.
    again,  ///< It has changed something, so the list starts over.
  };

  /// One need, and how far the remedies have got with it.
  struct Attempt {
    Need need;
    /// For a reservation or a resume: all that the pool can do by itself. True if that was enough.
    std::function<bool()> serve{};
    /// For an allocation.
    Request request{};
    Miss miss{};
    Receipt receipt{};

    Transit::Moment began{};  ///< When the list last started over.
    bool cannot_fit = false;  ///< Not even in all the memory that is not live.
    int races = 0;
    std::int64_t least_on_device = std::numeric_limits<std::int64_t>::max();
    int fruitless_sheds = 0;
    bool has_asked_neighbours = false;
    bool has_run_hooks = false;
    Remedy next_hook{};

    Outcome served_with(const Receipt& made) {
      receipt = made;
      return Outcome::served;
    }
  };
  using Step = Outcome (MissPath::*)(Attempt&);

  [[nodiscard]] bool run(std::span<const Step> remedies, Attempt& attempt);

  // The pool's own remedies.
  Outcome take_free_block(Attempt& attempt);
  Outcome move_or_grow(Attempt& attempt);
  Outcome borrow_headroom(Attempt& attempt);
  Outcome wait_on_stream(Attempt& attempt);
  Outcome borrow_from_mem_pool(Attempt& attempt);
  Outcome wait_on_host(Attempt& attempt);
  Outcome serve_whole(Attempt& attempt) {
    return attempt.serve() ? Outcome::served : Outcome::next;
  }

  // The others.
  Outcome wait_for_other_threads(Attempt& attempt);
  Outcome ask_neighbours(Attempt& attempt);
  Outcome release_inherited(Attempt& attempt);
  Outcome run_hooks(Attempt& attempt);
  Outcome run_hooks_unless_on_host(Attempt& attempt);
  Outcome offload(Attempt& attempt);
  Outcome spill(Attempt& attempt);

  Outcome take_loan(const ArenaLock& lock, Attempt& attempt);
  Outcome try_to_grow(Attempt& attempt);
  void release_unsuitable_pages(const Miss& miss);
  [[nodiscard]] bool has_many_stale_mappings();
  [[nodiscard]] bool could_fit(Miss& miss);
  [[nodiscard]] bool may_make_stream_wait(const Miss& miss) const;
  bool wait_for_oldest_pending(const Miss& miss);
  [[nodiscard]] bool try_reserve(Bytes size, const Caller& caller);
  /// Turns to plain segments if virtual memory is missing, or fails before it has ever worked.
  bool with_fallback(Miss& miss, const std::function<bool()>& grow);
  void fall_back_to_plain(Miss& miss, const std::string& reason);

  void before_miss();
  [[nodiscard]] static bool makes_progress(const ArenaLock& lock, Attempt& attempt);
  [[nodiscard]] bool shed(Bytes size, ShedFor reason, const Caller& caller);
  [[nodiscard]] OutOfMemory error_for(Bytes size, Purpose purpose, Spilling spilling = {}) const;
  [[noreturn]] void fail(Bytes size, const Caller& caller, Spilling spilling = {});

  SharedArena& arena_;
  PageStore& pages_;
  StreamOrder& order_;
  UnderLock<Planner>& planner_;
  Grower& grower_;
  Reclaimer& reclaimer_;
  Spill& spill_;
  Demotion& demotion_;
  Pause& pause_;
  Exports& exports_;
  Inspector& inspector_;
  UnderLock<Settings>& settings_;
  const Hooks& hooks_;
  std::atomic<bool> wants_preparing_{false};
  UnderLock<MoveCost> move_cost_;
};

}  // namespace torch_pool
