#pragma once

#include "guard/lender.h"

namespace torch_pool {

/// One thread's wait in line, from asking for room until it has that or gives up.
class TurnWait {
 public:
  struct Parts {
    Pool& pool;
    Standing& standing;
    Lender& lender;
    const Host& host;
  };

  /// What earlier waits found out, so that a job which spills does not wait again for each request.
  struct Lessons {
    Instant impatient_until{};
    Bytes timed_out_claim = 0;
    Instant hopeless{};
  };

  /// Gets in line. With no `patience` it waits only for memory that is on its way.
  TurnWait(const Parts& parts, Lessons& lessons, const Wish& wish, const Caller& caller,
           Seconds patience);
  TurnWait(const TurnWait&) = delete;
  TurnWait& operator=(const TurnWait&) = delete;
  ~TurnWait() { parts_.standing.leave_line(); }

  /// True once there is room. It throws what `Host::pause` throws.
  [[nodiscard]] bool run();
  /// After giving up: asks even the running jobs for their idle memory, if that could be enough or
  /// if `any_helps`.
  void make_last_call(bool any_helps);

 private:
  [[nodiscard]] bool wait_for_room();
  void look();
  void act_on(const Verdict& verdict);
  void plead(const Verdict& verdict);
  void begin_waiting();
  void pause();
  /// These two follow the course of the wait, so call each once in a round.
  [[nodiscard]] bool is_hopeless(const Verdict& verdict);
  [[nodiscard]] bool is_out_of_time(const Verdict& verdict);
  [[nodiscard]] bool should_be_modest(const Verdict& verdict) const;
  [[nodiscard]] bool all_have_heard() const;
  [[nodiscard]] Bytes lack() const { return scene_.self.waited_for; }

  Parts parts_;
  Lessons& lessons_;
  Wish wish_;
  Caller caller_;
  Duration patience_;
  Scene scene_;

  std::optional<std::shared_ptr<void>> waiting_;  ///< From `Host::begin_waiting`.

  Instant began_ = Instant::clock::now();
  Instant progress_ = began_;  ///< When the line last moved.
  std::size_t fewest_ahead_ = ~std::size_t{0};
  Duration last_round_{};
  Duration time_blocked_{};
  Instant hopeful_ = began_;  ///< When there was last hope.
  Instant free_changed_ = began_;
  std::optional<Verdict> announced_;
};

}  // namespace torch_pool
