#pragma once

#include "cooperation/waiter.h"

namespace torch_pool {

class Offloader;

/// A job's dealings with the other jobs of its user on one GPU. Safe from any thread.
///
/// Every job posts a status, for `torch-pool top` and for the neighbours' error messages. With
/// `cooperate` it also releases memory for them, and takes turns. It does nothing in a forked
/// child.
class Cooperation {
 public:
  Cooperation(Pool& pool, Scopes& scopes, Offloader& offloader, UseWatch& watch,
              const Runtime& runtime);
  Cooperation(const Cooperation&) = delete;
  Cooperation& operator=(const Cooperation&) = delete;
  // NOLINTNEXTLINE(bugprone-exception-escape): only for a fault in the pool.
  ~Cooperation() { shut_down(); }

  /// Call after the pool's settings have changed.
  void follow_settings();
  /// Ends the background work, for good.
  void shut_down();

  // The pool's hooks of the same names. The job posts its status at the first call.
  void await_turn(const Need& need);
  [[nodiscard]] Help ask_neighbours(const Need& need);
  [[nodiscard]] std::vector<Neighbour> list_neighbours();

  /// Whether some of the job's live memory went to the host for a neighbour. Takes no lock.
  [[nodiscard]] bool is_evicted() const { return state_.is_evicted(); }
  /// Before a use of memory: waits for the job's turn, and brings back what went to the host.
  void await_memory(const Caller& caller);

  /// Opens a `turn()` scope, **even if it throws**, as for Ctrl-C. With `waits` it first waits for
  /// room, and brings back what went to the host.
  void enter_scope(const Caller& caller, bool waits = true);
  void leave_scope();

 private:
  /// Lets one thread at a time get in line.
  class LineLock;

  /// Runs `wait` as the thread that is in line. It holds up no other thread meanwhile.
  void in_line(const std::function<void()>& wait);
  /// Ends a wait after which some memory may still be on the host.
  void take_what_there_is(Waiter& wait, bool has_room, const Caller& caller);
  void join();
  void register_in_folder();
  [[nodiscard]] std::optional<Seconds> listen();
  bool read_statuses(const StatusFolder& folder);
  [[nodiscard]] bool is_active() const;
  [[nodiscard]] Waiter::Parts parts() { return {pool_, state_, releaser_, runtime_, wakeups_}; }

  Pool& pool_;
  Offloader& offloader_;
  const Runtime& runtime_;
  const pid_t process_ = getpid();
  JobState state_;
  Releaser releaser_;

  std::mutex mutex_;  ///< For joining and leaving, and `has_ended_`.
  bool has_ended_ = false;
  std::atomic<bool> is_used_{false};
  std::atomic<bool> cooperates_{false};
  std::atomic<bool> has_neighbours_{false};  ///< Or memory to bring back.
  std::atomic<bool> is_stopping_{false};
  std::atomic<bool> is_asked_{false};
  std::atomic<bool> is_followed_{false};  ///< A neighbour waits for its status to change.
  std::atomic<std::uint32_t> wakeups_{0};

  std::mutex line_;  ///< Held by the thread that is in line.
  Waiter::PastWaits past_;

  Ticker listener_{[this] { return listen(); }};
};

}  // namespace torch_pool
