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
  [[nodiscard]] bool is_awake() const { return is_awake_; }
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
  /// A holder lets go of what `Holder::move_to` gave it, if that was not a block of the pool.
  void note_freed_on_host(Address address) { mover_.note_freed_on_host(address); }

  // For the pool

  bool shed(Bytes size, ShedFor reason, const Caller& caller) override;
  void before_request(const Request& request) override;
  void after_request(const Request& request, Range block) override;
  bool keeps_host_memory() override;

  // For the user

  /// Once `offload` is off, what fits comes back.
  void follow_settings(const Caller& caller);
  /// Brings back all that fits, and returns its bytes.
  Bytes unspill(const Caller& caller);
  [[nodiscard]] OffloadReport report();
  /// Empty if the job has always fitted, or has been warned.
  [[nodiscard]] std::string take_warning();

 private:
  class Lock;

  void wake();
  void sleep(const Caller& caller);
  void forget_all();
  /// Hears of what has happened without the lock.
  void catch_up();
  void end_launches();
  [[nodiscard]] bool make_room(Bytes size, const Caller& caller);
  Bytes bring_all_back();
  /// True if it is time to warn.
  [[nodiscard]] bool close_step(const Caller& caller);

  Pool& pool_;
  const Runtime& runtime_;
  std::atomic<Gate*> gate_{nullptr};
  std::atomic<bool> is_awake_{false};

  std::mutex mutex_;  ///< For the members below.
  Forecast forecast_;
  Inventory inventory_{pool_, forecast_};
  Meter meter_{pool_.driver()};
  Mover mover_{pool_, inventory_, meter_};
  Scheduler scheduler_{pool_, forecast_, inventory_, mover_};
  DemotionPlan plan_{pool_, runtime_, forecast_, inventory_, scheduler_, meter_};
  Operators operators_{pool_, forecast_, inventory_, mover_, scheduler_, plan_, meter_};
  std::unordered_map<std::thread::id, std::vector<Call>> launches_;
  std::uint64_t captures_ = 0;
  std::size_t steps_ = 0;
  std::size_t fitting_ = 0;  ///< The latest steps in a row that needed no host memory.
  std::size_t steps_to_sleep_ = kOffload.steps_to_sleep;
  Instant last_step_;
  bool has_overflowed_ = false;
  bool has_warned_ = false;
};

}  // namespace torch_pool
