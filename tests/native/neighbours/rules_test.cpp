#include "neighbours/rules.h"

#include "harness.h"
#include "neighbours/habits.h"

namespace torch_pool::testing {
namespace {

using namespace std::chrono_literals;
using Kind = Verdict::Kind;

/// Jobs on a device of 100 bytes. They came in the order in which they were added.
struct Table {
  Card& add(Phase phase, Bytes held, Bytes claim = 0) {
    Card& job = jobs.emplace_back();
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

  [[nodiscard]] Scene seen_by(const Card& self) const {
    Scene scene{self, {}, 100, headroom, now};
    for (const Card& job : jobs) {
      scene.free -= job.held;
      if (job.id != self.id) scene.others.present.push_back(job);
    }
    return scene;
  }
  [[nodiscard]] Verdict verdict(const Card& job) const { return decide(seen_by(job)); }
  [[nodiscard]] bool says(const Card& job, Kind kind) const { return verdict(job).kind == kind; }

  Instant now{1h};
  Bytes headroom = 0;
  std::deque<Card> jobs;
};

TEST(room_that_a_running_job_has_claimed_is_not_given_away) {
  Table table;
  Card& runner = table.add(Phase::running, 20, 70);
  Card& waiter = table.add(Phase::waiting, 0, 30);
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
  const Card& earlier = table.add(Phase::waiting, 0, 10);
  table.add(Phase::running, 20, 20).guess = 140;
  const Card& later = table.add(Phase::waiting, 0, 10);
  EXPECT(table.says(earlier, Kind::go));
  EXPECT(!table.says(later, Kind::go));
}

TEST(the_line_goes_by_priority_until_a_job_is_overdue) {
  Table table;
  Card& first = table.add(Phase::waiting, 0, 70);
  Card& second = table.add(Phase::waiting, 0, 70);
  EXPECT(table.says(first, Kind::go) && table.says(second, Kind::queue));
  second.priority = 1;
  EXPECT(table.says(first, Kind::queue) && table.says(second, Kind::go));
  first.set(Flag::overdue, true);
  EXPECT(table.says(first, Kind::go) && table.says(second, Kind::queue));
}

TEST(any_job_passes_one_that_is_blocked_but_only_a_tiny_one_passes_the_next) {
  Table table;
  Card& holder = table.add(Phase::resting, 60);
  const Card& large = table.add(Phase::waiting, 0, 70);
  Card& small = table.add(Phase::waiting, 0, 10);
  EXPECT(table.says(large, Kind::blocked) && table.says(small, Kind::go));
  holder.lendable = 50;
  EXPECT(table.says(large, Kind::gather) && table.says(small, Kind::queue));
  small.claim = 1;
  EXPECT(table.says(small, Kind::go));
}

TEST(live_memory_moves_only_when_idle_memory_is_too_little) {
  Table table;
  table.headroom = 5;
  Card& parked = table.add(Phase::resting, 80);
  parked.set(Flag::parked, true);
  parked.lendable = 20;
  parked.movable = 60;
  Card& waiter = table.add(Phase::waiting, 0, 40);
  EXPECT(table.says(waiter, Kind::gather) && table.verdict(waiter).victim == JobId{});
  waiter.claim = 70;
  EXPECT(table.verdict(waiter).victim == parked.id);
  EXPECT_EQ(table.verdict(waiter).victim_keeps, 25);
}

TEST(a_deadlock_is_broken_for_the_first_in_line_at_the_cost_of_the_last) {
  Table table;
  for (int job = 0; job < 3; ++job) table.add(Phase::waiting, 33, 43).movable = 33;
  EXPECT(table.verdict(table.jobs[0]).victim == table.jobs[2].id);
  EXPECT(table.says(table.jobs[1], Kind::queue) && table.says(table.jobs[2], Kind::queue));
  for (Card& job : table.jobs) {
    job.movable = 0;
    job.set(Flag::modest, true);
  }
  EXPECT(table.says(table.jobs[0], Kind::blocked) && table.says(table.jobs[2], Kind::deadlock));
}

TEST(a_bystander_that_keeps_running_only_puts_off_the_breaking_of_a_deadlock) {
  Table table;
  table.add(Phase::running, 2, 2);
  Card& first = table.add(Phase::waiting, 45, 60);
  Card& second = table.add(Phase::waiting, 45, 60);
  first.movable = second.movable = 45;
  EXPECT(table.says(first, Kind::blocked));
  first.set(Flag::stalled, true);
  EXPECT(table.verdict(first).victim == second.id);
}

TEST(memory_on_its_way_back_to_a_neighbour_is_not_taken_for_lost) {
  Table table;
  Card& returning = table.add(Phase::waiting, 10, 80);
  returning.set(Flag::evicted, true);
  returning.plea = Plea::idle;
  Scene scene = table.seen_by(table.add(Phase::waiting, 0, 80));
  scene.free -= 60;
  EXPECT(decide(scene).kind == Kind::queue);
  EXPECT_LE(80, within_hope(scene, 1min));
}

TEST(ranks_of_one_job_take_each_others_idle_memory_and_wait_for_nothing_else) {
  Table table;
  Card& runner = table.add(Phase::running, 50, 90);
  Card& waiter = table.add(Phase::waiting, 0, 40);
  runner.team = waiter.team = 7;
  runner.keeps = 0;
  EXPECT(table.says(waiter, Kind::go));
  waiter.claim = 60;
  EXPECT(table.says(waiter, Kind::blocked));
  EXPECT_EQ(within_hope(table.seen_by(waiter), 1min), 50);
  runner.lendable = 10;
  waiter.plea = table.verdict(waiter).plea;
  EXPECT(demands_on(runner, {&waiter, 1}, table.now).idle);
  runner.lent = table.now;
  EXPECT(table.says(waiter, Kind::blocked));
}

TEST(there_is_no_hope_in_reservations_or_in_jobs_that_have_long_been_still) {
  Table table;
  Card& holder = table.add(Phase::resting, 60);
  const Card& waiter = table.add(Phase::waiting, 0, 70);
  const auto hope = [&] { return within_hope(table.seen_by(waiter), 1min); };
  EXPECT_EQ(hope(), 100);
  holder.reserved = 25;
  EXPECT_EQ(hope(), 75);
  holder.active -= 2min;
  holder.lendable = 5;
  EXPECT_EQ(hope(), 45);
  holder.written -= 1min;
  EXPECT_EQ(hope(), 40);
}

TEST(the_low_point_of_a_loop_is_trusted_on_the_second_visit) {
  Habits habits;
  Instant now{1h};
  habits.start_watching(now);
  std::vector<Bytes> stops;
  for (const Bytes live : {900, 600, 400, 100, 500, 900, 600, 400, 450, 400, 101}) {
    habits.note_request(live, 20, now += 1ms);
    if (habits.is_near_trough(live) && habits.is_sure_of_trough()) stops.push_back(live);
  }
  EXPECT(stops == std::vector<Bytes>{101});
}

TEST(the_guess_fades_once_the_peak_stops_rising_and_old_peaks_are_forgotten) {
  Habits habits;
  habits.note_high(1000, 0s);
  EXPECT_EQ(habits.guess(0), 7000);
  habits.note_high(1000, 10s);
  EXPECT_EQ(habits.guess(1000), 0);
  for (int turn = 0; turn < 17; ++turn) {
    EXPECT_EQ(habits.peak(), 1000);
    habits.end_turn(false);
    habits.note_high(10, 0s);
  }
  EXPECT_EQ(habits.peak(), 10);
}

}  // namespace
}  // namespace torch_pool::testing
