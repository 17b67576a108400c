// What the pool does about moves that a job repeats, and about those that it does not.

#include <random>

#include "pool/move_cost.h"
#include "rig.h"

namespace torch_pool::testing {
namespace {

/// Four blocks, of which every other one makes way for a large one. Returns that one, still live.
Range fragment_then_join(Rig& rig, std::vector<Range>& kept, Stream stream = kMain) {
  kept = rig.fragment(4, 100 * kMiB);
  return rig.use(199 * kMiB, stream);
}

void run_step(Rig& rig) {
  std::vector<Range> kept;
  rig.free(fragment_then_join(rig, kept));
  for (const Range& block : kept) rig.free(block);
  rig.pool.check_invariants();
}

/// Runs the loop until it has settled, and leaves it in mid-step with its loan out.
Range settle(Rig& rig, std::vector<Range>& kept) {
  for (int step = 0; step < 6; ++step) run_step(rig);
  const std::uint64_t before = rig.activity().loans_repeated;
  const Range large = fragment_then_join(rig, kept);
  EXPECT_EQ(rig.activity().loans_repeated, before + 1);
  return large;
}

TEST(a_loop_stops_calling_the_driver_and_holds_what_is_live) {
  for (const Settings& settings : {Settings{}, Settings{.slack = 0}, Settings{.fences = false},
                                   Settings{.budget = Quantity{420 * kMiB}}}) {
    Rig rig(4 * kGiB, settings);
    for (int step = 0; step < 6; ++step) run_step(rig);
    const std::uint64_t calls = rig.activity().driver_calls();
    for (int step = 0; step < 20; ++step) run_step(rig);
    EXPECT_EQ(rig.activity().driver_calls(), calls);
    EXPECT_LE(rig.pool.stats().held_bytes.all.peak, 420 * kMiB);
    rig.finish();
  }
}

TEST(no_request_gets_the_pages_of_a_loan_that_is_out) {
  Rig rig(kGiB);
  std::vector<Range> kept;
  const Range large = settle(rig, kept);
  rig.device->fill(kMain, large, 9);
  rig.pool.trim({});
  for (int count = 0; count < 4; ++count) rig.stamp(50 * kMiB, 1);
  EXPECT(rig.holds(large, 9));
  rig.finish();
}

TEST(a_loan_is_not_taken_while_another_stream_may_use_its_pages) {
  Rig rig(kGiB);
  std::vector<Range> kept;
  const Range large = settle(rig, kept);
  rig.also_use(large, kSide);
  rig.free(large);
  const Range second = rig.use(large.size);
  rig.free(second);
  rig.device->advance(kSide, 1);
  EXPECT(rig.pool.survey().pending_bytes.current == 0 && second.start != large.start);
  EXPECT(rig.use(large.size, kThird).start != large.start);
  rig.finish();
}

TEST(a_loan_whose_pages_were_released_is_forgotten) {
  Rig rig(kGiB);
  std::vector<Range> kept;
  rig.free(settle(rig, kept));
  rig.set_limit(300 * kMiB);
  rig.set_limit(kGiB);
  EXPECT(rig.holds(rig.stamp(199 * kMiB, 4), 4));
  rig.finish();
}

TEST(a_loan_can_be_paused_and_shared) {
  for (const bool shares : {false, true}) {
    Rig rig(kGiB);
    std::vector<Range> kept;
    const Range large = settle(rig, kept);
    for (Bytes at = 0; at < large.size; at += kMiB)
      rig.device->fill(kMain, {large.start + at, 1}, 5);
    rig.device->fill(kMain, {large.start + (large.size - 1), 1}, 5);
    if (shares) {
      EXPECT(rig.pool.exports().share(large.start).value_or(Share{}).memory.contains(large));
    } else {
      rig.pool.pause(nullptr, Contents::keep);
      rig.pool.resume(nullptr);
    }
    rig.pool.check_invariants();
    EXPECT(rig.holds(large, 5));
    rig.finish();
  }
}

TEST(a_loop_survives_each_driver_call_failing) {
  fail_each_call(kGiB, {.page_size = 50 * kMiB}, [](Rig& rig, const auto& with_failure) {
    run_step(rig);
    with_failure([&] {
      for (int step = 0; step < 3; ++step) {
        std::vector<Range> blocks(4);
        for (Range& block : blocks) block = rig.allocate(100 * kMiB);
        for (const std::size_t at : {0, 2}) rig.free(blocks[at]);
        rig.free(rig.allocate(199 * kMiB));
        for (const std::size_t at : {1, 3}) rig.free(blocks[at]);
      }
    });
  });
}

TEST(what_is_remembered_stays_bounded_while_loops_come_and_go) {
  Rig rig(kGiB, {.slack = 0});
  rig.device->set_lagging(false);
  for (Bytes loop = 0; loop < 400; ++loop) {
    for (int step = 0; step < 5; ++step) {
      const std::vector<Range> kept = rig.fragment(4, 32 * kMiB);
      rig.free(rig.use((64 * kMiB) - (loop * 512)));
      for (const Range& block : kept) rig.free(block);
    }
    EXPECT_LE(rig.device->resources(), 1500);
  }
  EXPECT(rig.activity().loans_repeated > 400);
  rig.finish();
}

/// No two steps are alike. Returns the pages that the last hundred moved.
std::uint64_t moves_of_changing_shapes(Rig& rig) {
  rig.device->set_lagging(false);
  std::mt19937_64 random(3);
  std::uint64_t before = 0;
  for (int step = 0; step < 500; ++step) {
    if (step == 400) before = rig.activity().pages_moved;
    const Bytes size = (200 * kMiB) - (random() % (20 * kMiB));
    const std::vector<Range> kept = rig.fragment(4, size);
    rig.free(rig.use(2 * size));
    for (const Range& block : kept) rig.free(block);
  }
  return rig.activity().pages_moved - before;
}

TEST(moves_that_never_repeat_give_way_to_growth_unless_the_user_or_the_limit_forbids) {
  Rig roomy(4 * kGiB);
  EXPECT_LE(moves_of_changing_shapes(roomy), 100);
  for (const Settings& settings :
       {Settings{.slack = 0.01}, Settings{.budget = Quantity{860 * kMiB}}}) {
    Rig tight(4 * kGiB, settings);
    EXPECT(moves_of_changing_shapes(tight) > 1000);
    EXPECT_LE(tight.held() + (200 * kMiB), roomy.held());
  }
}

TEST(tensors_that_are_replaced_by_larger_ones_move_no_page) {
  Rig rig(8 * kGiB);
  std::vector<Range> cache(64);
  for (Bytes length = 300; length < 340; ++length) {
    for (Range& tensor : cache) {
      const Range old = std::exchange(tensor, rig.allocate(length * 128 * kKiB));
      if (old.size > 0) rig.free(old);
    }
  }
  EXPECT_EQ(rig.activity().pages_moved, 0);
  EXPECT_LE(rig.held(), 66 * cache[0].size);
}

/// The pages that one step creates, in a job that empties the cache after each.
std::uint64_t pages_of_an_emptied_step(Rig& rig) {
  const std::uint64_t before = rig.activity().pages_created;
  std::vector<Range> blocks(64);
  for (Range& block : blocks) block = rig.use(64 * kMiB);
  for (const Range& block : blocks) rig.free(block);
  rig.pool.trim({});
  EXPECT_EQ(rig.device->used(), 0);
  return rig.activity().pages_created - before;
}

TEST(the_habit_of_emptying_the_cache_gets_large_pages_while_there_is_room) {
  Rig roomy(16 * kGiB);
  Rig tight(4 * kGiB);
  Rig chosen(16 * kGiB, {.page_size = 8 * kMiB});
  for (int step = 0; step < 2; ++step) {
    for (Rig* rig : {&roomy, &tight, &chosen}) EXPECT_EQ(pages_of_an_emptied_step(*rig), 512);
  }
  EXPECT_EQ(pages_of_an_emptied_step(roomy), 32);
  EXPECT_EQ(pages_of_an_emptied_step(tight), 512);
  EXPECT_EQ(pages_of_an_emptied_step(chosen), 512);
}

TEST(small_survivors_keep_no_large_pages) {
  Rig rig(16 * kGiB, {.budget = Quantity{1040 * kMiB}});
  rig.free(rig.allocate(kGiB));
  std::vector<Range> small(1000);
  for (Range& block : small) block = rig.allocate(kMiB);
  for (std::size_t at = 0; at < small.size(); ++at) {
    if (at % 8 != 0) rig.free(small[at]);
  }
  rig.pool.trim({});
  EXPECT_EQ(rig.held(), 250 * kMiB);
  rig.finish();
}

TEST(moves_that_go_on_costing_time_are_reported_once) {
  using std::chrono::seconds;
  MoveCost cost;
  const MoveCost::Clock::time_point start;
  EXPECT(!cost.check(start, {}) && !cost.check(start + seconds(10), seconds(5)));
  EXPECT(!cost.check(start + seconds(20), seconds(5)) &&
         !cost.check(start + seconds(30), seconds(6)));
  EXPECT(cost.check(start + seconds(40), seconds(11)) == 0.5);
  EXPECT(!cost.check(start + seconds(50), seconds(16)));
  EXPECT(describe_move_cost(0, 0.5, true).find("50% of this job's time") != std::string::npos);
}

}  // namespace

}  // namespace torch_pool::testing
