// What the pool does about moves that a job repeats, and about those that it does not.

#include <malloc.h>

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

TEST(a_step_that_borrows_twelve_times_the_device_stops_calling_the_driver) {
  Rig rig(420 * kMiB, {.slack = 0});
  rig.device->set_lagging(false);
  const auto step = [&] {
    for (Bytes layer = 0; layer < 25; ++layer) {
      const std::vector<Range> kept = rig.fragment(4, 100 * kMiB);
      rig.free(rig.use((199 * kMiB) - (layer * kAlignment)));
      for (const Range& block : kept) rig.free(block);
    }
  };
  for (int count = 0; count < 4; ++count) step();
  const Activity before = rig.activity();
  step();
  EXPECT_EQ(rig.activity().loans_repeated, before.loans_repeated + 25);
  EXPECT_EQ(rig.activity().driver_calls(), before.driver_calls());
  EXPECT_EQ(rig.activity().host_waits, 0);
  rig.finish();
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

// `make stress` runs this for ten million operations.
TEST(what_is_remembered_stays_bounded_while_loops_come_and_go) {
  constexpr std::uint64_t kOperationsInALoop = 50;
  const std::uint64_t loops =
      from_environment("TORCH_POOL_STRESS_OPERATIONS", 20'000) / kOperationsInALoop;
  Rig rig(kGiB, {.slack = 0});
  rig.device->set_lagging(false);
  const Bytes heap = mallinfo2().uordblks;
  for (std::uint64_t loop = 0; loop < loops; ++loop) {
    // It outlives the loop's steps, so that no two loops pass the same points.
    const Range marker = rig.allocate((2 * kMiB) + (loop / 4096 * 512));
    for (int step = 0; step < 5; ++step) {
      std::array<Range, 4> blocks;
      for (Range& block : blocks) block = rig.allocate(32 * kMiB);
      for (const std::size_t at : {0, 2}) rig.free(blocks.at(at));
      rig.free(rig.allocate((64 * kMiB) - (loop % 4096 * 512)));
      for (const std::size_t at : {1, 3}) rig.free(blocks.at(at));
    }
    rig.free(marker);
    EXPECT_LE(rig.device->resources(), 1500);
    if (loop % 100 == 0) EXPECT_LE(mallinfo2().uordblks, heap + (2 * kMiB));
  }
  EXPECT(rig.activity().loans_repeated > loops);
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

/// Two streams take turns with one block's worth of memory. Returns the last hundred steps' fences.
std::uint64_t fences_of_streams_in_turn(Rig& rig) {
  rig.device->set_lagging(false);
  std::uint64_t before = 0;
  for (int step = 0; step < 600; ++step) {
    if (step == 500) before = rig.activity().fences;
    for (const Stream stream : {kMain, kSide}) rig.free(rig.use(100 * kMiB, stream));
  }
  return rig.activity().fences - before;
}

TEST(fences_in_every_step_give_way_to_growth_unless_the_user_or_the_limit_forbids) {
  Rig roomy(kGiB);
  EXPECT_EQ(fences_of_streams_in_turn(roomy), 0);
  for (const Settings& settings :
       {Settings{.slack = 0}, Settings{.budget = Quantity{150 * kMiB}}}) {
    Rig tight(kGiB, settings);
    EXPECT(fences_of_streams_in_turn(tight) > 0);
    EXPECT_LE(tight.held(), 150 * kMiB);
  }
}

TEST(blocks_that_are_added_in_a_row_get_pages_of_their_own_which_can_still_move) {
  Rig rig(8 * kGiB);
  const std::vector<Range> kept = rig.fragment(100, 15 * kMiB);
  EXPECT_LE(rig.activity().pages_created, 200);
  rig.set_limit(1520 * kMiB);
  EXPECT(rig.holds(rig.stamp(700 * kMiB, 2), 2));
  rig.finish();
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

/// A loop of huge blocks whose places take some steps to repeat, as in a network with few layers.
TEST(a_loop_of_huge_blocks_waits_for_its_loans_and_does_not_grow) {
  Rig rig(80 * kGiB);
  rig.device->set_lagging(false);
  const auto replace = [&](Range& block, Bytes size) {
    const Range old = std::exchange(block, rig.allocate(size * kMiB));
    if (old.size > 0) rig.free(old);
  };
  Range state;
  Range update;
  Range mask;
  for (const Bytes scale : {1, 4, 16}) {
    for (int step = 0; step < 10; ++step) {
      Range hidden;
      replace(state, 110 * scale);
      for (const Bytes size : {111, 110, 220, 440, 440, 89}) replace(hidden, size * scale);
      replace(mask, 7 * scale);
      replace(hidden, 89 * scale);
      replace(update, 89 * scale);
      rig.free(hidden);
    }
  }
  const Stats stats = rig.pool.stats();
  EXPECT_LE(stats.held_bytes.all.peak, stats.live_bytes.all.peak / 100 * 105);
}

TEST(pages_are_smaller_under_a_small_budget_and_larger_in_a_large_pool) {
  const auto page_of = [](Bytes budget, Bytes size) {
    Rig rig(80 * kGiB, {.budget = Quantity{budget}});
    rig.allocate(size);
    return size / rig.activity().pages_created;
  };
  EXPECT_EQ(page_of(2 * kGiB, kGiB), 2 * kMiB);
  EXPECT_EQ(page_of(80 * kGiB, 512 * kMiB), 8 * kMiB);
  EXPECT_EQ(page_of(80 * kGiB, kGiB), 16 * kMiB);
  EXPECT_EQ(page_of(80 * kGiB, 10 * kGiB), 16 * kMiB);
  EXPECT_EQ(page_of(12 * kGiB, 10 * kGiB), 8 * kMiB);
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
}

/// Replaces blocks by others of random sizes, with up to 1,900 MiB live, until it has moved pages
/// for `moves` of them.
MoveCause cause_after_random_moves(Rig& rig, int moves) {
  std::mt19937 random(moves);
  std::vector<Range> live;
  for (int tries = 0; moves > 0 && tries < 100'000; ++tries) {
    const Bytes size = (8 + (random() % 192)) * kMiB;
    while (rig.pool.live_bytes() + size > 1900 * kMiB) {
      std::swap(live[random() % live.size()], live.back());
      rig.free(live.back());
      live.pop_back();
    }
    const std::uint64_t moved = rig.activity().pages_moved;
    live.push_back(rig.allocate(size));
    rig.device->synchronize();
    if (rig.activity().pages_moved > moved) --moves;
  }
  EXPECT_EQ(moves, 0);
  for (const Range& block : live) rig.free(block);
  return rig.pool.move_cause();
}

TEST(moves_are_blamed_on_the_limit_whenever_there_is_no_room_to_grow) {
  const auto cause = [](Bytes capacity, const Settings& settings, int moves) {
    Rig rig(capacity, settings);
    return cause_after_random_moves(rig, moves);
  };
  const Quantity tight{2 * kGiB};
  EXPECT(cause(16 * kGiB, {.budget = tight}, 400) == MoveCause::at_limit);
  EXPECT(cause(2 * kGiB, {}, 400) == MoveCause::at_limit);
  EXPECT(cause(16 * kGiB, {.slack = 1, .budget = tight}, 100) == MoveCause::at_limit);
  EXPECT(cause(16 * kGiB, {.slack = 0}, 100) == MoveCause::chosen_slack);
  EXPECT(cause(16 * kGiB, {}, 20) == MoveCause::changing_shapes);
}

TEST(moves_are_no_longer_blamed_on_a_budget_that_was_raised) {
  Rig rig(16 * kGiB, {.slack = 0, .budget = Quantity{1960 * kMiB}});
  EXPECT(cause_after_random_moves(rig, 300) == MoveCause::at_limit);
  rig.pool.configure([](Settings& settings) { settings.budget = Quantity{8 * kGiB}; });
  EXPECT(cause_after_random_moves(rig, 100) == MoveCause::chosen_slack);
}

TEST(the_report_on_moves_suggests_only_what_would_change_them) {
  const auto says = [](MoveCause cause, const char* words) {
    return describe_move_cost(0, 0.5, cause).find(words) != std::string::npos;
  };
  EXPECT(says(MoveCause::at_limit, "50% of this job's time"));
  EXPECT(!says(MoveCause::at_limit, "slack"));
  EXPECT(says(MoveCause::chosen_slack, "slack=auto"));
  EXPECT(says(MoveCause::changing_shapes, "slack=100%"));
  EXPECT(!says(MoveCause::changing_shapes, "slack=auto"));
}

}  // namespace

}  // namespace torch_pool::testing
