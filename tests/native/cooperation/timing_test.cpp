// The rules that depend on time, on a clock that moves only when a job pauses.

#include "cooperation/waiter.h"
#include "own_folder.h"
#include "rig.h"

namespace torch_pool::testing {
namespace {

/// A job on a device of 256 MiB, of which a scripted neighbour holds 200.
struct TimedJob {
  TimedJob() {
    runtime.pause = [this](Seconds /*asked*/) { pass(std::chrono::milliseconds(100)); };
    state.set_folder(std::make_shared<StatusFolder>("gpu", runtime.now));
    state.set_terms(true, 0);
    std::ignore = rig.device->allocate_segment(neighbour.held);
    neighbour.set(Flag::cooperates, true);
    pass({});
  }

  void pass(Duration time) {
    now += time;
    if (!neighbour_is_stopped) neighbour.written = neighbour.active = now;
    neighbours_folder.post(neighbour);
    each_round();
  }

  /// Asks for 100 MiB. Returns the seconds until it gave up, or nothing if it got the room.
  std::optional<double> gives_up_after(Seconds timeout) {
    const Instant began = now;
    Waiter waiter({rig.pool, state, releaser, runtime, wakeups}, past, {.size = 100 * kMiB}, {},
                  timeout);
    return waiter.run() ? std::nullopt : std::optional(Seconds(now - began).count());
  }

  OwnFolder folder;
  Instant now{std::chrono::hours(1)};
  Runtime runtime{.now = [this] { return now; }};
  Rig rig{256 * kMiB};
  Scopes scopes{rig.pool};
  UseWatch watch;
  JobState state{rig.pool, scopes, watch, runtime.now};
  Releaser releaser{rig.pool, state, watch, runtime, [](const auto& swap) { return swap(), true; }};
  std::atomic<std::uint32_t> wakeups{0};
  Waiter::PastWaits past;

  StatusFolder neighbours_folder{"gpu", runtime.now};
  JobStatus neighbour{.phase = Phase::running, .held = 200 * kMiB, .keeps = 200 * kMiB};
  bool neighbour_is_stopped = false;
  std::function<void()> each_round = [] {};
};

bool is_about(std::optional<double> found, Seconds wanted) {
  return found && *found >= wanted.count() && *found < wanted.count() + 0.5;
}

TEST(a_job_waits_for_a_busy_neighbour_until_its_timeout_and_not_again_at_once) {
  TimedJob job;
  EXPECT(is_about(job.gives_up_after(Seconds(60)), Seconds(60)));
  EXPECT(job.gives_up_after(Seconds(60)) < 5.0);
  job.pass(std::chrono::minutes(2));
  EXPECT(is_about(job.gives_up_after(Seconds(60)), Seconds(60)));
}

TEST(a_neighbour_that_works_in_a_turn_scope_is_waited_for_beyond_the_timeout) {
  TimedJob job;
  const Instant leaves = job.now + std::chrono::seconds(100);
  job.each_round = [&] { job.neighbour.set(Flag::in_turn_scope, job.now < leaves); };
  EXPECT(is_about(job.gives_up_after(Seconds(10)), Seconds(110)));
}

TEST(a_stopped_neighbour_is_waited_for_only_briefly) {
  TimedJob job;
  job.neighbour_is_stopped = true;
  EXPECT(is_about(job.gives_up_after(Seconds(600)), kCooperation.wait_for_stopped));
}

TEST(a_job_goes_before_any_priority_after_half_of_its_timeout) {
  TimedJob job;
  const Instant began = job.now;
  std::optional<double> overdue;
  job.each_round = [&] {
    if (!overdue && job.neighbours_folder.read().present.at(0).has(Flag::overdue))
      overdue = Seconds(job.now - began).count();
  };
  EXPECT(job.gives_up_after(Seconds(20)) && is_about(overdue, Seconds(10)));
}

TEST(a_job_that_goes_quiet_loses_its_turn) {
  TimedJob job;
  std::ignore = job.state.refresh();
  std::ignore = job.rig.use(16 * kMiB);
  EXPECT(job.state.refresh().phase == Phase::running);
  job.pass(kCooperation.quiet_ends_turn - std::chrono::milliseconds(1));
  EXPECT(job.state.refresh().phase == Phase::running);
  job.pass(std::chrono::milliseconds(1));
  EXPECT(job.state.refresh().phase == Phase::resting);
}

TEST(a_job_that_works_without_allocating_is_not_parked) {
  TimedJob job;
  for (int use = 0; use < 3; ++use) {
    job.pass(std::chrono::seconds(5));
    job.watch.note({});
    EXPECT(!job.state.is_parked());
  }
  job.pass(kCooperation.quiet_parks);
  EXPECT(job.state.is_parked());
}

TEST(a_parked_job_enters_a_turn_scope_only_through_its_releaser) {
  TimedJob job;
  job.state.enter_scope();
  EXPECT(job.state.enter_scope_unless_parked());
  for (int nested = 0; nested < 2; ++nested) job.state.leave_scope();
  EXPECT(!job.state.enter_scope_unless_parked() && job.state.is_parked());
}

TEST(a_job_that_was_evicted_in_a_short_pause_is_not_parked_in_the_next) {
  using namespace std::chrono_literals;
  Parking parking;
  Instant now{1h};
  parking.note_use(now);
  EXPECT(!parking.is_quiet(now + 1ms) && parking.is_quiet(now + 100ms));
  parking.note_evicted(now += 100ms);
  parking.note_use(now);
  EXPECT(!parking.is_quiet(now + 150ms) && parking.is_quiet(now + 200ms));
  parking.note_evicted(now += 200ms);
  parking.note_use(now += 1s);
  EXPECT(parking.is_quiet(now + 150ms));
}

}  // namespace
}  // namespace torch_pool::testing
