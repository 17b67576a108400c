#pragma once

#include "cooperation/releaser.h"

namespace torch_pool {

/// One thread's wait in line, from asking for room until it has that or gives up.
class Waiter {
 public:
  struct Parts {
    Pool& pool;
    JobState& state;
    Releaser& releaser;
    const Runtime& runtime;
    const std::atomic<std::uint32_t>& wakeups;  ///< How often a neighbour has woken the job.
  };

  /// What earlier waits found out, so that a job which spills does not wait again for each request.
  struct PastWaits {
    Instant no_wait_until{};
    Bytes timed_out_claim = 0;
    Instant hopeless{};
  };

  /// Gets in line. With no `timeout` it waits only for memory that is on its way.
  Waiter(const Parts& parts, PastWaits& past, const WaitReason& reason, const Caller& caller,
         Seconds timeout);
  Waiter(const Waiter&) = delete;
  Waiter& operator=(const Waiter&) = delete;
  ~Waiter();

  /// True once there is room. It throws what `Runtime::pause` throws.
  [[nodiscard]] bool run();
  /// After giving up: asks even the running jobs for their idle memory, if that could be enough or
  /// if `any_helps`.
  void make_last_call(bool any_helps);

 private:
  [[nodiscard]] bool wait_for_room();
  void look();
  void act_on(Verdict verdict);
  void post_verdict(const Verdict& verdict);
  void begin_waiting();
  void pause();
  /// Whether what it waits for can happen at any moment, with no neighbour to wake it.
  [[nodiscard]] bool is_next() const;
  /// These two follow the course of the wait, so call each once in a round.
  [[nodiscard]] bool is_hopeless(const Verdict& verdict);
  [[nodiscard]] bool is_out_of_time(const Verdict& verdict);
  [[nodiscard]] bool should_go_stepwise(const Verdict& verdict) const;
  [[nodiscard]] bool all_have_posted() const;
  [[nodiscard]] Bytes lack() const { return view_.self.waited_for; }

  Parts parts_;
  PastWaits& past_;
  WaitReason reason_;
  Caller caller_;
  Duration timeout_;
  View view_;
  std::uint32_t wakeups_ = 0;  ///< Before the view was read.

  std::optional<std::shared_ptr<void>> waiting_;  ///< From `Runtime::begin_waiting`.

  Instant began_ = parts_.runtime.now();
  Instant progress_ = began_;  ///< When the line last moved.
  std::size_t fewest_ahead_ = ~std::size_t{0};
  Duration last_round_{};
  Duration time_blocked_{};
  Instant hopeful_ = began_;  ///< When there was last hope.
  Instant free_changed_ = began_;
  std::optional<Verdict> posted_;
};

}  // namespace torch_pool
