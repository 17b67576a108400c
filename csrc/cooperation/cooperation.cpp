#include "cooperation/cooperation.h"

#include "base/on_exit.h"
#include "offload/offloader.h"
#include "uses/turnstile.h"

namespace torch_pool {
namespace {

Neighbour::Answer answer_of(const JobStatus& job, bool asks, Instant now) {
  using Answer = Neighbour::Answer;
  if (!job.has(Flag::cooperates)) return Answer::does_not_cooperate;
  if (!asks) return Answer::cooperation_is_off;
  if (!job.answers(now)) return Answer::silent;
  return job.releasable == 0 || now - job.released < kCooperation.longest_silence
             ? Answer::gave_all
             : Answer::too_little;
}

}  // namespace

class Cooperation::LineLock {
 public:
  explicit LineLock(Cooperation& owner) : owner_(owner), lock_(owner.line_, std::defer_lock) {}
  LineLock(const LineLock&) = delete;
  LineLock& operator=(const LineLock&) = delete;
  ~LineLock() {
    if (lock_) is_taken_by_this_thread = false;
  }

  /// The thread before it may wait a long time, and need the GIL meanwhile.
  void take() {
    while (!lock_.try_lock()) owner_.runtime_.pause(kCooperation.poll_early);
    is_taken_by_this_thread = true;
    owner_.pool_.divert_hits(false);  // The other threads may be about to free what is missing.
  }

  /// A signal handler or a finalizer may allocate while its thread waits.
  static inline thread_local bool is_taken_by_this_thread = false;

 private:
  Cooperation& owner_;
  std::unique_lock<std::mutex> lock_;
};

Cooperation::Cooperation(Pool& pool, Scopes& scopes, Offloader& offloader, UseWatch& watch,
                         const Runtime& runtime)
    : pool_(pool),
      offloader_(offloader),
      runtime_(runtime),
      state_(pool, scopes, watch, runtime.now),
      releaser_(pool, state_, watch, runtime, [&offloader](const std::function<void()>& swap) {
        return offloader.while_untouched(swap, Offloader::Urgency::low);
      }) {}

void Cooperation::follow_settings() {
  static std::atomic<bool> has_warned{false};
  if (!is_used_ || getpid() != process_ || pool_.driver().uuid().empty()) return;
  if (pool_.settings().cooperate) state_.set_team(runtime_.team());
  try {
    const std::scoped_lock lock(mutex_);
    if (!has_ended_) join();
  } catch (const Error& error) {
    if (!pool_.settings().cooperate || has_warned.exchange(true)) return;
    runtime_.warn(std::string("torch_pool cannot cooperate with other jobs (") + error.what() +
                  "), so this one runs alone.");
  }
}

void Cooperation::register_in_folder() {
  state_.set_folder(std::make_shared<StatusFolder>(pool_.driver().uuid(), runtime_.now));
}

void Cooperation::join() {
  if (!state_.folder()) register_in_folder();
  const Settings settings = pool_.settings();
  const std::shared_ptr<StatusFolder> folder = state_.folder();
  state_.set_terms(settings.cooperate, settings.priority);
  cooperates_ = settings.cooperate;
  if (read_statuses(*folder)) {
    for (const JobStatus& job : folder->read().present) folder->wake(job.id);
  }
  folder->wake(folder->id());
  listener_.wake();
}

void Cooperation::shut_down() {
  if (getpid() != process_) return;
  const std::scoped_lock lock(mutex_);
  if (std::exchange(has_ended_, true) || !state_.folder()) return;
  // Exiting takes a while. A rank's device may never fall idle, if another rank has failed.
  if (is_asked_ && state_.refresh().team == 0)
    pool_.driver().attempt([&] { pool_.release_idle(); });
  is_stopping_ = true;
  state_.folder()->wake(state_.folder()->id());
  listener_.stop();
  releaser_.stop();
  pool_.divert_hits(false);
  // The memory comes free only when the process has ended. Until then, the status tells the
  // neighbours that it is worth waiting for.
  if (cooperates_.exchange(false) && has_neighbours_) {
    state_.post_last_status();
  } else {
    state_.folder()->leave();
  }
}

std::optional<Seconds> Cooperation::listen() {
  if (is_stopping_) return std::nullopt;
  const std::shared_ptr<StatusFolder> folder = state_.folder();
  const auto message = folder->socket().listen(is_followed_ ? kCooperation.post_interval_while_asked
                                                            : kCooperation.post_interval);
  if (message) ++wakeups_;
  if (message == WakeupSocket::Message::trim && cooperates_) releaser_.trim();
  // A job in a line with others reads the statuses itself, and has little to do for them unless
  // they wake it.
  const auto only_waits = [&] {
    const JobStatus self = state_.refresh();
    return self.phase == Phase::waiting && self.releasable == 0;
  };
  if (message || is_followed_ || !is_asked_ || !only_waits()) read_statuses(*folder);
  try {
    if (!folder->is_intact()) register_in_folder();
  } catch (const Error&) {
    return kCooperation.post_interval;  // The job is alone until the folder can be used again.
  }
  return Seconds::zero();
}

/// Acts on what the neighbours ask. True if any of them cooperates.
bool Cooperation::read_statuses(const StatusFolder& folder) {
  const Neighbours others = cooperates_ ? folder.read() : Neighbours{};
  const auto cooperates = [](const JobStatus& job) { return job.has(Flag::cooperates); };
  const bool any = std::ranges::any_of(others.present, cooperates) ||
                   std::ranges::any_of(others.gone, cooperates);
  const auto demands = [&](const JobStatus& self) {
    return demands_on(self, others.present, self.written);
  };
  const JobStatus self = state_.learn(demands);
  has_neighbours_ = any || self.has(Flag::evicted);
  const Demands asked = demands(self);
  is_asked_ = asked.any_waits;
  is_followed_ = asked.any_waits && (asked.keep != kUnlimited ||
                                     (self.phase != Phase::waiting && !self.has(Flag::parked)));
  pool_.divert_hits(state_.wants_every_request());
  releaser_.respond(self, asked);
  return any;
}

bool Cooperation::is_active() const {
  return cooperates_ && !LineLock::is_taken_by_this_thread && getpid() == process_;
}

void Cooperation::await_turn(const Need& need) {
  if (!is_used_ && !is_used_.exchange(true)) follow_settings();
  if (!has_neighbours_ || !is_active() || need.purpose == Purpose::reserve) return;
  const bool is_capturing = need.is_capturing || pool_.is_capturing();
  if (state_.may_pass(need.size, is_capturing) || need.size > state_.totals().limit) return;
  const Settings settings = pool_.settings();
  const WaitReason reason{
      .size = need.size, .is_capturing = is_capturing, .can_do_without = pool_.means().host};
  in_line([&] {
    // The thread before it may have got the room for both.
    if (need.size == 0 && !state_.should_wait_for_memory()) return;
    Waiter wait(parts(), past_, reason, need.caller, Seconds(settings.oom_timeout));
    // If there is no room, the pool's own remedies may still find some.
    take_what_there_is(wait, wait.run(), need.caller);
  });
}

void Cooperation::await_memory(const Caller& caller) {
  if (!is_active() || !state_.should_wait_for_memory()) return;
  has_neighbours_ = true;
  await_turn({.caller = caller});
}

void Cooperation::in_line(const std::function<void()>& wait) {
  turnstile::stand_aside(runtime_, [&] {
    LineLock line(*this);
    line.take();
    wait();
  });
}

void Cooperation::take_what_there_is(Waiter& wait, bool has_room, const Caller& caller) {
  if (!state_.is_evicted()) return;
  if (!has_room) {
    wait.make_last_call(true);
    releaser_.bring_back(caller);
  }
  if (state_.to_bring_back() == 0 || !pool_.means().host) return;
  state_.forget_eviction();
  offloader_.shed(0, ShedFor::request, caller);
}

Help Cooperation::ask_neighbours(const Need& need) {
  if (!is_active() || need.failures > kCooperation.most_failures ||
      !read_statuses(*state_.folder()))
    return Help::none;
  const Account account = pool_.account();
  if (account.limit <= account.held + account.device_free) return Help::none;
  WaitReason reason{need.size, need.purpose == Purpose::reserve, false,
                    need.is_capturing || pool_.is_capturing()};
  // The request has failed with room that looked enough. So the idle bytes are stranded in partly
  // used pages, and each further failure asks for more.
  if (need.failures > 1 && need.purpose != Purpose::reserve) {
    if (!reason.is_capturing) pool_.release_idle(need.caller);
    const Totals totals = state_.totals();
    const Bytes reserved_and_idle = surplus(totals.reserved, totals.held - totals.idle);
    Bytes margin = kCooperation.first_margin;
    for (int failure = 2; failure < need.failures; ++failure) margin *= 4;
    reason.size = surplus(need.size, reserved_and_idle) + margin;
    reason.is_new_memory = true;
  }
  const Settings settings = pool_.settings();
  reason.can_do_without = need.purpose == Purpose::allocate && pool_.means().host;
  Help help = Help::room;
  in_line([&] {
    // A reservation has a timeout of its own.
    Waiter wait(parts(), past_, reason, need.caller,
                Seconds(need.purpose == Purpose::reserve ? 0 : settings.oom_timeout));
    if (wait.run()) return;
    wait.make_last_call(settings.spill || settings.offload);
    help = Help::all_there_is;
  });
  return help;
}

std::vector<Neighbour> Cooperation::list_neighbours() {
  std::vector<Neighbour> found;
  const std::shared_ptr<StatusFolder> folder = getpid() == process_ ? state_.folder() : nullptr;
  if (!folder) return found;
  for (const JobStatus& job : folder->read().present) {
    if (job.held == 0) continue;
    found.push_back({job.process, job.short_command(), job.held, job.reserved,
                     answer_of(job, cooperates_, runtime_.now())});
  }
  std::ranges::sort(found, std::greater{}, &Neighbour::held);
  return found;
}

void Cooperation::enter_scope(const Caller& caller, bool waits) {
  if (getpid() != process_) return;
  {
    // The scope opens before the job leaves the line, so that nobody can take the room in between.
    LineLock line(*this);
    std::optional<Waiter> wait;
    const OnExit enter([&] { releaser_.enter_scope(); });
    if (!waits || !has_neighbours_ || LineLock::is_taken_by_this_thread || state_.is_in_scope())
      return;
    line.take();
    if (state_.is_in_scope()) return;
    const WaitReason reason{.opens_scope = true, .can_do_without = pool_.means().host};
    wait.emplace(parts(), past_, reason, caller, Seconds(pool_.settings().oom_timeout));
    take_what_there_is(*wait, wait->run(), caller);
  }
  if (state_.to_bring_back() > 0) {
    runtime_.warn(
        "torch_pool.turn() could not bring all of this job's tensors back to the GPU. They"
        " still work, but those left in host memory are slow.");
  }
}

void Cooperation::leave_scope() {
  if (getpid() == process_) state_.leave_scope();
}

}  // namespace torch_pool
