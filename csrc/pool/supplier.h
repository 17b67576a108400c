#pragma once

#include "features/exports.h"
#include "features/residence.h"
#include "pool/hooks.h"
#include "pool/inspector.h"
#include "pool/miss_ladder.h"
#include "pool/move_cost.h"

namespace torch_pool {

/// Sees a need for memory through to its end: an allocation that missed, a reservation or a resume.
/// Safe from any thread, without the pool's lock.
///
/// The pool's own remedies come first, then the neighbours, then the user's hooks and policy, then
/// offloading and spilling, and last the error. It is the only part that runs the hooks.
class Supplier {
 public:
  struct Parts {
    Arena& arena;
    PageStore& pages;
    StreamOrder& order;
    Planner& planner;
    Grower& grower;
    MissLadder& ladder;
    Spiller& spiller;
    Residence& residence;
    Pauser& pauser;
    Exports& exports;
    Inspector& inspector;
    ActivityLog& activity;
  };

  Supplier(const Parts& parts, const Hooks& hooks) : parts_(parts), hooks_(hooks) {}

  /// These three throw `OutOfMemory`.
  [[nodiscard, gnu::noinline]] Receipt allocate(const Request& request);
  void reserve(Bytes size, const Caller& caller);
  Bytes resume(Tag tag, const Caller& caller);

  void apply(const Settings& settings) {
    waits_ = settings.on_oom == OomPolicy::wait_and_retry;
    offloads_ = settings.offload.has_value();
  }
  void set_shedder(Shedder shedder);
  /// With `offload`, moves what is held beyond the budget to the host. True if it moved anything.
  bool shed_to_limit();
  void prepare_on_next_miss() { wants_preparing_ = static_cast<bool>(hooks_.prepare); }
  /// Frees the blocks that other processes have let go of.
  void collect_shared() const;

 private:
  void before_miss();
  void give_warnings();
  [[nodiscard]] std::optional<Receipt> serve(Miss& miss, const Request& request);
  [[nodiscard]] std::optional<Receipt> try_ladder(Miss& miss, const Request& request);
  [[nodiscard]] bool shed(Bytes size, ShedFor reason);
  [[nodiscard]] bool try_reserve(Bytes size, const Caller& caller);
  template <typename Attempt>
  auto with_fallback(Miss& miss, const Attempt& attempt);
  void fall_back_to_plain(Miss& miss, const std::string& reason);
  template <typename Attempt>
  auto despite_other_threads(const Attempt& attempt);
  template <typename Attempt>
  auto with_neighbours(const Need& need, const Attempt& attempt);
  /// Runs the next of the user's remedies. False if there is none left.
  [[nodiscard]] bool recover(Remedy& remedy, Bytes size, Purpose purpose) const;
  [[nodiscard]] OutOfMemory error_for(Bytes size, Purpose purpose, Spilling spilling = {}) const;
  [[noreturn]] void fail(Bytes size, const Caller& caller, Spilling spilling = {});

  Parts parts_;
  const Hooks& hooks_;
  std::atomic<bool> waits_{false};
  std::atomic<bool> offloads_{false};
  std::atomic<bool> wants_preparing_{false};
  // Under the pool's lock.
  MoveCost move_cost_;
  std::shared_ptr<const Shedder> shedder_;
};

}  // namespace torch_pool
