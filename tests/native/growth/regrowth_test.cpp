// Jobs that empty the cache after each step.

#include <cmath>
#include <random>

#include "rig.h"
#include "stock_model.h"

namespace torch_pool::testing {
namespace {

/// The pages that one step of `count` blocks creates.
std::uint64_t pages_of_an_emptied_step(Rig& rig, Bytes size = 64 * kMiB, std::size_t count = 64) {
  const std::uint64_t before = rig.activity().pages_created;
  std::vector<Range> blocks(count);
  for (Range& block : blocks) block = rig.use(size);
  for (const Range& block : blocks) rig.free(block);
  rig.pool.check_invariants();
  rig.pool.trim({});
  return rig.activity().pages_created - before;
}

std::uint64_t pages_once_it_is_a_habit(Rig& rig, Bytes size = 64 * kMiB, std::size_t count = 64) {
  for (int step = 0; step < 2; ++step) pages_of_an_emptied_step(rig, size, count);
  return pages_of_an_emptied_step(rig, size, count);
}

TEST(the_habit_of_emptying_the_cache_gets_one_page_for_each_block) {
  for (const Bytes capacity : {4 * kGiB, 80 * kGiB}) {
    Rig rig(capacity);
    EXPECT_EQ(pages_once_it_is_a_habit(rig), 64);
    EXPECT_EQ(rig.device->used(), 0);
    rig.finish();
  }
  Rig huge(24 * kGiB);
  EXPECT_EQ(pages_once_it_is_a_habit(huge, 16 * kGiB, 1), 1);
  Rig chosen(16 * kGiB, {.page_size = 8 * kMiB});
  EXPECT_EQ(pages_once_it_is_a_habit(chosen), 512);
}

TEST(private_pages_waste_no_room_that_the_step_needs) {
  Rig rig(80 * kGiB, {.budget = Quantity{1110 * kMiB}});
  EXPECT_LE(500, pages_once_it_is_a_habit(rig, 11 * kMiB, 100));
}

TEST(with_room_a_step_takes_no_more_pages_than_the_stock_allocator_takes_segments) {
  Rig rig(16 * kGiB);
  pages_once_it_is_a_habit(rig);
  const std::uint64_t before = rig.activity().pages_created;
  StockModel stock;
  for (const Bytes size : {200, 3, 70, 9, 40, 250}) {
    std::vector<std::pair<Range, StockModel::Id>> blocks(16);
    for (auto& each : blocks) each = {rig.use(size * kMiB), stock.allocate(size * kMiB)};
    for (const auto& [ours, stocks] : blocks) rig.free(ours), stock.free(stocks);
    if (size == 40) EXPECT_EQ(rig.activity().pages_created - before, stock.segments_made());
  }
  rig.finish();
}

TEST(the_rest_of_a_private_page_is_used_after_the_habit_has_ended) {
  Rig rig(8 * kGiB);
  pages_once_it_is_a_habit(rig, kGiB, 2);
  rig.free(rig.use(2 * kGiB));
  rig.use(4 * kMiB);
  rig.pool.trim({});
  rig.pool.configure([](Settings& settings) { settings.budget = Quantity{2 * kGiB}; });
  EXPECT_EQ(rig.held(), 2 * kGiB);
  rig.use(2000 * kMiB);
  rig.finish();
}

TEST(near_the_limit_a_private_page_serves_the_next_block_of_its_size_and_no_other) {
  Rig rig(5 * kGiB);
  pages_once_it_is_a_habit(rig);
  const Range first = rig.use(64 * kMiB);
  rig.free(first);
  for (const Bytes size : {2 * kMiB, 40 * kMiB}) EXPECT(!rig.use(size).overlaps(first));
  EXPECT(rig.use(64 * kMiB, kSide).start != first.start);
  EXPECT(rig.use(63 * kMiB).start == first.start);
  rig.finish();
}

TEST(idle_private_pages_make_way_for_a_step_that_is_different) {
  for (const Bytes reserved : {Bytes{0}, 4 * kGiB}) {
    Rig rig(4 * kGiB);
    pages_once_it_is_a_habit(rig);
    std::vector<Range> blocks(64);
    for (Range& block : blocks) block = rig.use(64 * kMiB);
    if (reserved > 0) rig.pool.reserve(reserved);
    for (const Range& block : blocks) rig.free(block);
    rig.free(rig.use(4 * kGiB));
    rig.pool.unreserve(reserved);
    rig.finish();
  }
}

TEST(private_pages_go_back_while_the_device_finishes_the_step) {
  Rig rig(16 * kGiB);
  pages_once_it_is_a_habit(rig);
  std::vector<Range> blocks(64);
  for (Range& block : blocks) block = rig.use(64 * kMiB);
  for (const Range& block : blocks) {
    rig.free(block);
    rig.free(rig.use(64 * kMiB));
  }
  Bytes used_at_the_last_wait = 0;
  const std::uint64_t released = rig.activity().pages_released;
  rig.device->set_onlooker([&](std::string_view call) {
    if (call == "synchronize") used_at_the_last_wait = rig.device->used();
  });
  rig.pool.trim({});
  rig.device->set_onlooker({});
  EXPECT(used_at_the_last_wait > 0 && used_at_the_last_wait < kGiB);
  EXPECT_EQ(rig.activity().pages_released - released, 64);
}

TEST(an_emptied_step_survives_each_driver_call_failing) {
  fail_each_call(kGiB, {}, [](Rig& rig, const auto& with_failure) {
    pages_once_it_is_a_habit(rig, 64 * kMiB, 4);
    with_failure([&] {
      for (const Bytes size : {64, 64, 3, 200}) rig.free(rig.allocate(size * kMiB));
      rig.pool.trim({});
    });
  });
}

TEST(a_region_that_makes_way_again_and_again_comes_back_in_large_pages) {
  Rig rig(80 * kGiB);
  const Tag cache = make_tag("cache");
  for (int count = 0; count < 8; ++count)
    std::ignore = rig.pool.allocate({512 * kMiB, {}, Backing::paged, cache});
  std::uint64_t created = 0;
  for (int step = 0; step < 4; ++step) {
    created = rig.activity().pages_created;
    rig.pool.pause(cache, Contents::discard);
    pages_of_an_emptied_step(rig);
    rig.pool.resume(cache);
  }
  EXPECT_EQ(rig.activity().pages_created - created, 64 + 32);
  rig.finish();
}

TEST(resetting_the_statistics_changes_no_decision) {
  const auto pages_and_peak = [](bool resets) {
    Rig rig(16 * kGiB);
    std::vector<std::pair<std::uint64_t, Bytes>> steps;
    for (int step = 0; step < 6; ++step) {
      if (resets) rig.pool.observation().reset_totals();
      rig.pool.observation().reset_peaks();
      // So much work that emptying the cache costs little beside it.
      for (int count = 0; count < 4000; ++count) rig.free(rig.allocate(512));
      const std::uint64_t pages = pages_of_an_emptied_step(rig, 33 * kMiB, 10);
      steps.emplace_back(pages, rig.pool.stats().held_bytes.all.peak);
    }
    return steps;
  };
  EXPECT(pages_and_peak(true) == pages_and_peak(false));
}

/// Makes the same calls of the pool and of a model of the stock allocator.
class ChangingHabits {
 public:
  explicit ChangingHabits(std::uint64_t seed) : random_(seed) { rig_.device->set_lagging(false); }

  /// Some steps of one shape. Now and then, blocks of one kind outlive their step.
  void run_phase() {
    std::vector<Bytes> sizes(1 + (random_() % 4));
    for (Bytes& size : sizes) size = any_size();
    const std::size_t layers = 1 + (random_() % 40);
    const bool has_temporaries = random_() % 2 == 0;
    const bool empties = random_() % 4 != 0;
    for (std::uint64_t steps = 1 + (random_() % 6); steps > 0; --steps) {
      run_step(sizes, layers, has_temporaries);
      if (empties || steps == 1) empty_cache();
    }
    if (random_() % 2 == 0) free_all(survivors_);
  }

 private:
  using Blocks = std::vector<std::pair<Range, StockModel::Id>>;

  Bytes any_size() {
    return static_cast<Bytes>(std::exp2(std::uniform_real_distribution(17.0, 28.5)(random_)));
  }

  void run_step(const std::vector<Bytes>& sizes, std::size_t layers, bool has_temporaries) {
    const std::size_t surviving = random_() % (4 * sizes.size());
    const std::size_t stride = 1 + (random_() % 3);
    Blocks saved;
    for (std::size_t layer = 0; layer < layers; ++layer) {
      for (std::size_t kind = 0; kind < sizes.size(); ++kind) {
        const Bytes size = sizes[kind];
        if (rig_.pool.live_bytes() > 40 * kGiB) break;
        Blocks made{{rig_.allocate(size), stock_.allocate(size)}};
        if (kind == surviving && layer % stride == 0) {
          survivors_.push_back(made.front());
        } else {
          has_temporaries&& kind == 0 ? free_all(made) : saved.push_back(made.front());
        }
      }
    }
    free_all(saved);
  }

  void free_all(Blocks& blocks) {
    for (const auto& [ours, stocks] : std::exchange(blocks, {})) {
      rig_.free(ours);
      stock_.free(stocks);
    }
  }

  void empty_cache() {
    rig_.pool.trim({});
    stock_.empty_cache();
    EXPECT_LE(rig_.held(), stock_.held() + (stock_.held() / 4) + (64 * kMiB));
  }

  std::mt19937_64 random_;
  Rig rig_{{.capacity = 80 * kGiB, .has_real_addresses = false}};
  StockModel stock_;
  Blocks survivors_;
};

TEST(random_habits_never_leave_much_more_held_than_the_stock_allocator_would) {
  for (std::uint64_t seed = 0; seed < from_environment("TORCH_POOL_TEST_SEEDS", 24); ++seed) {
    try {
      ChangingHabits job(seed);
      for (int phase = 0; phase < 6; ++phase) job.run_phase();
    } catch (const Failure& failure) {
      fail("seed " + std::to_string(seed) + ": " + failure.message);
    }
  }
}

}  // namespace
}  // namespace torch_pool::testing
