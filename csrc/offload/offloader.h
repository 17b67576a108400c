#pragma once

#include <mutex>

#include "offload/operators.h"

namespace torch_pool {

/// Runs a job that does not fit on one device. Safe from any thread.
///
/// It sleeps until a request fails. Then it raises the gate, and hears of every use of a large
/// tensor until the job has fitted for a while. With no gate it does nothing, and requests spill.
///
/// Note [The offloader's lock]. It is held across driver calls, and the GIL may be taken under it.
/// So a thread gives up the GIL while it waits for it, and a free never takes it.
class Offloader final : public Offloading {
 public:
  Offloader(Pool& pool, const Runtime& runtime) : pool_(pool), runtime_(runtime) {}
  Offloader(const Offloader&) = delete;
  Offloader& operator=(const Offloader&) = delete;
  ~Offloader() override;

  /// It must outlive this.
  void set_gate(Gate& gate) { gate_ = &gate; }
  /// From now on a job that does not fit only spills. False if the gate is up, and so stays.
  [[nodiscard]] bool remove_gate();
  [[nodiscard]] bool is_awake() const { return is_awake_; }
  /// Whether `end` has a use for recipes.
  [[nodiscard]] bool keeps_recipes() const { return scheduler_.recomputes(); }
  /// Whether the calling thread is in one of these methods. Those that it calls then do nothing.
  [[nodiscard]] static bool is_running();

  // For the gate

  /// `end` must follow, even if this throws.
  void begin(Call& call);
  /// It may warn, and so throw.
  void end(Call& call, std::span<Operand> results);
  /// In place of `end`, if the operator has thrown. It does nothing after `end`.
  void abandon(Call& call);
  /// A kernel is about to be launched on a tensor, which counts as written, and as in use until the
  /// thread's next operator or large request.
  void note_launch(const Operand& operand, Stream stream);
  /// The program is about to get the address of the block that starts at `start`.
  void expose(Address start);
  /// The program is about to get the tensor that starts at `start`, which may be dropped.
  void remake(Address start);
  /// Nothing can be made again on a stream that is capturing, as any but the default one may be.
  void before_capture();
  /// A holder lets go of what `Holder::move_to` gave it, if that was not a block of the pool.
  void note_freed_on_host(Address address) { mover_.note_freed_on_host(address); }

  // For the pool

  bool shed(Bytes size, ShedFor reason, const Caller& caller) override;
  void before_request(const Request& request) override;
  void after_request(const Request& request, Range block) override;
  bool keeps_host_memory() override;
  void keep_tape() override;
  [[nodiscard]] bool is_replaying() const override { return operators_.is_replaying(); }

  // For the others who swap pages

  enum class Urgency : std::uint8_t {
    low,
    high,     ///< It waits for the offloader for as long as that takes.
    highest,  ///< And it goes on beside a thread that stays in one call outside the operators.
  };
  /// Runs `swap` while neither the job nor the offloader can touch device memory. False, without
  /// running it, if that cannot be made sure of.
  [[nodiscard]] bool while_untouched(const std::function<void()>& swap, Urgency urgency);

  // For the user

  /// Once `offload` and `recompute` are off, what fits comes back.
  void follow_settings(const Caller& caller);
  /// Brings back all that fits, and returns its bytes.
  Bytes unspill(const Caller& caller);
  [[nodiscard]] OffloadReport report();
  /// Empty if the job has always fitted, or has been warned.
  [[nodiscard]] std::string take_warning();

 private:
  class Lock;

  /// Runs `work` under the lock once it has caught up, unless it is asleep.
  template <typename Work>
  void if_awake(const Work& work);
  void wake();
  /// A job that has room again pays for no tape, until a batch is foretold not to fit.
  void choose_whether_to_recompute();
  void release_host_memory(const Caller& caller);
  void sleep(const Caller& caller);
  void forget_all();
  /// Hears of what has happened without the lock.
  void catch_up();
  void end_launches();
  [[nodiscard]] bool shed_now(Bytes size, ShedFor reason, const Caller& caller);
  [[nodiscard]] bool make_room(Bytes size, const Caller& caller);
  Bytes bring_all_back();
  /// True if it is time to warn.
  [[nodiscard]] bool close_step(const Caller& caller);

  Pool& pool_;
  const Runtime& runtime_;
  std::atomic<Gate*> gate_{nullptr};
  std::atomic<bool> is_awake_{false};

  std::mutex mutex_;  ///< For the members below.
  Means means_;
  Forecast forecast_;
  Inventory inventory_{pool_, forecast_};
  Meter meter_{pool_.driver()};
  Tape tape_{forecast_, inventory_};
  Costs costs_{pool_.driver()};
  Mover mover_{pool_, inventory_, costs_, meter_};
  Dropper dropper_{pool_, forecast_, inventory_, costs_, meter_};
  Scheduler scheduler_{pool_, forecast_, inventory_, mover_, dropper_, tape_, costs_, means_};
  DemotionPlan plan_{pool_, runtime_, forecast_, inventory_, scheduler_, meter_, means_};
  Operators operators_{pool_,      forecast_, inventory_, mover_, dropper_,
                       scheduler_, plan_,     tape_,      costs_, meter_};
  std::unordered_map<std::thread::id, std::vector<Call>> launches_;
  std::uint64_t captures_ = 0;
  std::size_t steps_ = 0;
  std::size_t fitting_ = 0;  ///< The latest steps in a row that needed no host memory.
  std::size_t steps_to_release_ = kOffload.steps_to_release;
  bool has_released_ = false;  ///< Since the job last overflowed.
  Instant last_step_;
  bool has_overflowed_ = false;
  bool has_warned_ = false;
};

}  // namespace torch_pool
