#include "cooperation/rules.h"

#include "cooperation/usage_history.h"
#include "harness.h"

namespace torch_pool::testing {
namespace {

using namespace std::chrono_literals;
using Kind = Verdict::Kind;

/// Jobs on a device of 100 bytes. They came in the order in which they were added.
struct Table {
  JobStatus& add(Phase phase, Bytes held, Bytes claim = 0) {
    JobStatus& job = jobs.emplace_back();
    job.id = JobId{jobs.size()};
    job.written = job.active = now;
    job.since = now - 1s;
    job.ticket = Instant(std::chrono::seconds(jobs.size()));
    job.set(Flag::cooperates, true);
    job.phase = phase;
    job.held = held;
    job.claim = claim;
    job.keeps = std::max(held, claim);
    return job;
  }

  [[nodiscard]] View seen_by(const JobStatus& self) const {
    View view{self, {}, 100, headroom, now};
    for (const JobStatus& job : jobs) {
      view.free -= job.held;
      if (job.id != self.id) view.others.present.push_back(job);
    }
    return view;
  }
  [[nodiscard]] Verdict verdict(const JobStatus& job) const { return decide(seen_by(job)); }
  [[nodiscard]] bool says(const JobStatus& job, Kind kind) const {
    return verdict(job).kind == kind;
  }

  Instant now{1h};
  Bytes headroom = 0;
  std::deque<JobStatus> jobs;
};

TEST(room_that_a_running_job_has_claimed_is_not_given_away) {
  Table table;
  JobStatus& runner = table.add(Phase::running, 20, 70);
  JobStatus& waiter = table.add(Phase::waiting, 0, 30);
  EXPECT(table.says(waiter, Kind::go));
  waiter.claim = 70;
  EXPECT(table.says(waiter, Kind::blocked));
  runner.keeps = 10;
  EXPECT(table.says(waiter, Kind::await));
  runner.written -= 1min;
  EXPECT(table.says(waiter, Kind::go));
}

TEST(a_job_that_is_still_rising_holds_up_only_those_behind_it) {
  Table table;
  const JobStatus& earlier = table.add(Phase::waiting, 0, 10);
  table.add(Phase::running, 20, 20).guess = 140;
  const JobStatus& later = table.add(Phase::waiting, 0, 10);
  EXPECT(table.says(earlier, Kind::go));
  EXPECT(!table.says(later, Kind::go));
}

TEST(the_line_goes_by_priority_until_a_job_is_overdue) {
  Table table;
  JobStatus& first = table.add(Phase::waiting, 0, 70);
  JobStatus& second = table.add(Phase::waiting, 0, 70);
  EXPECT(table.says(first, Kind::go) && table.says(second, Kind::queue));
  second.priority = 1;
  EXPECT(table.says(first, Kind::queue) && table.says(second, Kind::go));
  first.set(Flag::overdue, true);
  EXPECT(table.says(first, Kind::go) && table.says(second, Kind::queue));
}

TEST(any_job_passes_one_that_is_blocked_but_only_a_tiny_one_passes_the_next) {
  Table table;
  JobStatus& holder = table.add(Phase::resting, 60);
  const JobStatus& large = table.add(Phase::waiting, 0, 70);
  JobStatus& small = table.add(Phase::waiting, 0, 10);
  EXPECT(table.says(large, Kind::blocked) && table.says(small, Kind::go));
  holder.releasable = 50;
  EXPECT(table.says(large, Kind::gather) && table.says(small, Kind::queue));
  small.claim = 1;
  EXPECT(table.says(small, Kind::go));
}

TEST(live_memory_moves_only_when_idle_memory_is_too_little) {
  Table table;
  table.headroom = 5;
  JobStatus& parked = table.add(Phase::resting, 80);
  parked.set(Flag::parked, true);
  parked.releasable = 20;
  parked.movable = 60;
  JobStatus& waiter = table.add(Phase::waiting, 0, 40);
  EXPECT(table.says(waiter, Kind::gather) && table.verdict(waiter).victim == JobId{});
  waiter.claim = 70;
  EXPECT(table.verdict(waiter).victim == parked.id);
  EXPECT_EQ(table.verdict(waiter).victim_keeps, 25);
  // Its status runs ahead of the device while the pages go.
  waiter.victim = parked.id;
  waiter.victim_keeps = 30;
  parked.set(Flag::releasing, true);
  EXPECT_EQ(table.verdict(waiter).victim_keeps, 30);
}

TEST(a_teammate_gives_way_only_if_it_says_when_it_works) {
  Table table;
  JobStatus& parked = table.add(Phase::resting, 80);
  parked.set(Flag::parked, true);
  parked.movable = 80;
  JobStatus& waiter = table.add(Phase::waiting, 0, 40);
  parked.team = waiter.team = 1;
  EXPECT(table.says(waiter, Kind::blocked));
  parked.uses_scopes = 1;
  EXPECT(table.verdict(waiter).victim == parked.id);
}

TEST(a_deadlock_is_broken_for_the_first_in_line_at_the_cost_of_the_last) {
  Table table;
  for (int job = 0; job < 3; ++job) table.add(Phase::waiting, 33, 43).movable = 33;
  EXPECT(table.verdict(table.jobs[0]).victim == table.jobs[2].id);
  EXPECT(table.says(table.jobs[1], Kind::queue) && table.says(table.jobs[2], Kind::queue));
  for (JobStatus& job : table.jobs) {
    job.movable = 0;
    job.set(Flag::stepwise, true);
  }
  EXPECT(table.says(table.jobs[0], Kind::blocked) && table.says(table.jobs[2], Kind::deadlock));
}

TEST(a_bystander_that_keeps_running_only_puts_off_the_breaking_of_a_deadlock) {
  Table table;
  table.add(Phase::running, 2, 2);
  JobStatus& first = table.add(Phase::waiting, 45, 60);
  JobStatus& second = table.add(Phase::waiting, 45, 60);
  first.movable = second.movable = 45;
  EXPECT(table.says(first, Kind::blocked));
  first.set(Flag::stalled, true);
  EXPECT(table.verdict(first).victim == second.id);
}

TEST(memory_on_its_way_back_to_a_neighbour_is_not_taken_for_lost) {
  Table table;
  JobStatus& returning = table.add(Phase::waiting, 10, 80);
  returning.set(Flag::evicted, true);
  returning.ask = Ask::idle;
  View view = table.seen_by(table.add(Phase::waiting, 0, 80));
  view.free -= 60;
  EXPECT(decide(view).kind == Kind::queue);
  EXPECT_LE(80, most_obtainable(view, 1min));
}

TEST(ranks_of_one_job_take_each_others_idle_memory_and_wait_for_nothing_else) {
  Table table;
  JobStatus& runner = table.add(Phase::running, 50, 90);
  JobStatus& waiter = table.add(Phase::waiting, 0, 40);
  runner.team = waiter.team = 7;
  runner.keeps = 0;
  EXPECT(table.says(waiter, Kind::go));
  waiter.claim = 60;
  EXPECT(table.says(waiter, Kind::blocked));
  EXPECT_EQ(most_obtainable(table.seen_by(waiter), 1min), 50);
  runner.releasable = 10;
  waiter.ask = table.verdict(waiter).ask;
  EXPECT(demands_on(runner, {&waiter, 1}, table.now).idle);
  runner.released = table.now;
  EXPECT(table.says(waiter, Kind::blocked));
}

TEST(there_is_no_hope_in_reservations_or_in_jobs_that_have_long_been_still) {
  Table table;
  JobStatus& holder = table.add(Phase::resting, 60);
  const JobStatus& waiter = table.add(Phase::waiting, 0, 70);
  const auto hope = [&] { return most_obtainable(table.seen_by(waiter), 1min); };
  EXPECT_EQ(hope(), 100);
  holder.reserved = 25;
  EXPECT_EQ(hope(), 75);
  holder.active -= 2min;
  holder.releasable = 5;
  EXPECT_EQ(hope(), 75);
  holder.set(Flag::parked, true);
  EXPECT_EQ(hope(), 45);
  holder.written -= 1min;
  EXPECT_EQ(hope(), 40);
}

TEST(the_low_point_of_a_loop_is_trusted_on_the_second_visit) {
  UsageHistory usage;
  Instant now{1h};
  usage.start_watching(now);
  std::vector<Bytes> stops;
  for (const Bytes live : {900, 600, 400, 100, 500, 900, 600, 400, 450, 400, 101}) {
    usage.note_request(live, 20, now += 1ms);
    if (usage.is_near_trough(live) && usage.is_sure_of_trough()) stops.push_back(live);
  }
  EXPECT(stops == std::vector<Bytes>{101});
}

TEST(the_guess_fades_once_the_peak_stops_rising_and_old_peaks_are_forgotten) {
  UsageHistory usage;
  usage.note_high(1000, 0s);
  EXPECT_EQ(usage.guess(0), 7000);
  usage.note_high(1000, 10s);
  EXPECT_EQ(usage.guess(1000), 0);
  for (int turn = 0; turn < 17; ++turn) {
    EXPECT_EQ(usage.peak(), 1000);
    usage.end_turn(false);
    usage.note_high(10, 0s);
  }
  EXPECT_EQ(usage.peak(), 10);
}

}  // namespace
}  // namespace torch_pool::testing
