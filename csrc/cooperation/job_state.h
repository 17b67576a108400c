#pragma once

#include <memory>
#include <mutex>

#include "cooperation/parking.h"
#include "cooperation/rules.h"
#include "cooperation/usage_history.h"
#include "pool/scopes.h"
#include "pool/totals.h"
#include "uses/use_watch.h"

namespace torch_pool {

/// What a thread gets in line for.
struct WaitReason {
  Bytes size = 0;
  bool is_new_memory = false;  ///< The pool's own idle memory cannot serve it.
  bool opens_scope = false;    ///< It is about to enter `torch_pool.turn()`.
  bool is_capturing = false;
  bool can_do_without = false;  ///< It can offload what does not fit.
};

/// How bad a wait has become. `Flag` explains the two.
struct Lateness {
  bool is_overdue = false;
  bool is_stalled = false;
};

/// Where this job stands among its neighbours on one GPU, and the status that says so. It never
/// waits for them, and makes no call that waits for the device. Safe from any thread.
class JobState {
 public:
  JobState(Pool& pool, Scopes& scopes, const UseWatch& watch, TimeSource clock)
      : pool_(pool), scopes_(scopes), watch_(watch), clock_(std::move(clock)) {}

  [[nodiscard]] Totals totals() const;
  /// Null until there is one.
  [[nodiscard]] std::shared_ptr<StatusFolder> folder();
  void set_folder(std::shared_ptr<StatusFolder> folder);
  void set_terms(bool cooperates, std::int32_t priority);
  void set_team(std::uint64_t team);

  /// Brings the status up to date, and posts it. A job that has gone quiet loses its turn here.
  JobStatus refresh();
  /// The same, after learning what the neighbours ask of a job with its status.
  JobStatus learn(const std::function<Demands(const JobStatus&)>& demands_on);
  /// Posts a last status, which offers nothing.
  void post_last_status();
  /// Whether every request should come to `may_pass`, and not only the misses.
  [[nodiscard]] bool wants_every_request();
  /// False if the request must get in line. It ends the turn if that is wanted, and it is time.
  [[nodiscard]] bool may_pass(Bytes size, bool is_capturing);

  // Waiting. Only one thread at a time may be in line.

  void get_in_line(const WaitReason& reason);
  void post_verdict(const Verdict& verdict, Lateness lateness);
  /// For the rest of this turn, it claims one request at a time.
  void go_stepwise();
  /// Starts the turn. False if the job has come to lack more than the `room` that was found for it.
  [[nodiscard]] bool admit(Bytes room);
  void leave_line();

  // `torch_pool.turn()`

  void enter_scope();
  /// A parked job's live memory may be leaving in the background. It then returns false.
  [[nodiscard]] bool enter_scope_unless_parked();
  void leave_scope();
  [[nodiscard]] bool is_in_scope();
  /// See `Flag::parked`.
  [[nodiscard]] bool is_parked();

  // Releasing memory for the neighbours

  /// The neighbours count on it for a while, and longer by the `live` bytes that it works on now.
  /// It may be called again for each stage.
  void begin_releasing(Bytes live = 0);
  void end_releasing();
  void note_released(Instant began);
  void note_trimmed(Instant began, Bytes size);
  /// The device turned out to have work of the job's.
  void note_device_busy();
  /// Another thread may be using the memory. For a while, the job offers none that is live.
  void refuse_eviction();
  void note_evicted(Bytes moved, Bytes wanted);
  /// Takes no lock.
  [[nodiscard]] bool is_evicted() const { return evicted_ > 0; }
  /// Whether a use should wait for that memory. After a wait in vain, it does not for a while.
  [[nodiscard]] bool should_wait_for_memory();
  /// What is still on the host is the offloader's affair.
  void forget_eviction();
  /// The live bytes that went to the host for a neighbour, and that the job now wants back.
  [[nodiscard]] Bytes to_bring_back();

 private:
  using Lock = std::scoped_lock<std::mutex>;

  /// Runs `change` between reading the pool's totals and posting the status.
  template <typename Change>
  JobStatus update(const Change& change);
  void read_totals();
  void note_activity(bool rises);
  void follow_activity();
  void count_scope();
  void begin_turn();
  void start_running();
  void end_turn();
  void fill_in_status();
  [[nodiscard]] bool claims_peak() const;
  [[nodiscard]] Bytes claim() const;
  [[nodiscard]] Bytes kept_between_steps() const;
  [[nodiscard]] Bytes allowed_at_rest() const;
  [[nodiscard]] std::chrono::duration<double> slice() const;
  [[nodiscard]] bool has_had_its_slice() const { return now_ - phase_began_ >= slice(); }
  [[nodiscard]] bool should_yield() const;
  [[nodiscard]] bool has_finished_request() const;
  [[nodiscard]] Duration quiet_that_ends_turn() const;
  [[nodiscard]] bool should_bring_back() const { return evicted_ > 0 && now_ >= next_try_; }
  [[nodiscard]] bool parked() const;
  [[nodiscard]] bool can_move() const { return !has_nothing_to_move_ && now_ >= refused_until_; }
  [[nodiscard]] Seconds stay() const;
  [[nodiscard]] bool has_had_its_stay() const;
  [[nodiscard]] bool has_outstayed() const;
  [[nodiscard]] bool may_move_in_line() const;

  Pool& pool_;
  Scopes& scopes_;
  const UseWatch& watch_;
  TimeSource clock_;
  std::mutex mutex_;  ///< For all below. It is taken before the pool's lock.
  std::shared_ptr<StatusFolder> folder_;
  JobStatus status_ = status_of_this_process();
  Demands demands_;
  Instant asked_since_{};  ///< Since when a neighbour has been waiting.
  UsageHistory usage_;

  Instant now_{};
  Totals totals_;
  std::optional<Scopes::Id> peak_since_turn_;  ///< Follows the peak since the last turn ended.
  bool is_rising_ = false;                     ///< The latest change of the bytes live was upwards.

  Instant phase_began_{};
  Bytes live_at_rest_ = 0;
  Bytes granted_ = 0;                 ///< The bytes live that this turn has room for.
  Bytes wanted_ = 0;                  ///< The bytes live after the latest request that got in line.
  Duration longest_pause_{};          ///< After a fall, since the last turn ended.
  Duration usual_pause_{};            ///< Between two steps of its loop. Zero if it does not loop.
  bool began_evicted_ = false;        ///< This turn did.
  std::optional<WaitReason> reason_;  ///< While it is in line.
  bool is_between_steps_ = false;     ///< It got in line to begin a turn.
  bool was_blocked_ = false;          ///< In this wait.
  /// Since when it has had room for its work.
  std::optional<Instant> stay_began_;

  Parking parking_;
  std::uint32_t uses_ = 0;

  std::optional<Instant> releasing_until_;
  Instant releasing_ended_{};
  Bytes stranded_ = 0;  ///< Idle, but it did not go when the job last released memory.
  std::atomic<Bytes> evicted_{0};
  Instant refused_until_{};
  bool has_nothing_to_move_ = false;
  Instant next_try_{};  ///< To bring evicted memory back.
};

}  // namespace torch_pool
