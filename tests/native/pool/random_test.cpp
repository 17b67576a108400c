#include <array>
#include <future>

#include "random_job.h"

namespace torch_pool::testing {
namespace {

/// TORCH_POOL_TEST_SEEDS runs more.
std::uint64_t seed_count() { return from_environment("TORCH_POOL_TEST_SEEDS", 24); }

/// From a device that is always full to one that seldom is, with now and then less on offer.
DeviceTraits traits_for(std::uint64_t seed) {
  DeviceTraits traits = device_of((96 * kMiB) << (seed % 3));
  traits.has_virtual_memory = seed % 11 != 10;
  if (seed % 5 == 4) traits.address_budget = 3 * traits.capacity;
  return traits;
}

/// Runs a job in which each of the pool's driver calls fails if `fails` says so. The steps of a
/// repeat have been checked before, up to its first failure.
Activity run_job(std::uint64_t seed, int steps, const std::function<bool()>& fails,
                 bool is_repeat = false) {
  Rig rig(traits_for(seed), {.fences = seed % 7 != 6});
  RandomJob job(rig, {.seed = seed, .has_external_stream = seed % 4 == 3});
  bool has_failed = false;
  rig.device->set_saboteur([&](std::string_view) {
    if (!RandomJob::in_pool || !fails()) return;
    has_failed = true;
    throw DriverError("injected");
  });
  try {
    for (int step = 0; step < steps; ++step) {
      job.step();
      if (has_failed || !is_repeat) rig.pool.check_invariants();
    }
    job.finish();
    rig.device->set_saboteur({});
    rig.finish();
  } catch (const Failure& failure) {
    fail("seed " + std::to_string(seed) + ": " + failure.message);
  } catch (const std::exception& error) {
    fail("seed " + std::to_string(seed) + ": " + error.what());
  }
  return rig.activity();
}

/// Fails every other call in turn, from number `first`. All of them in one test would take too long
/// under a sanitizer.
void fail_calls_in_turn(std::uint64_t seed, int first) {
  int total = 0;
  run_job(seed, 200, [&] { return ++total < 0; });
  EXPECT(total > 200);
  for (int doomed = first; doomed < total; doomed += 2) {
    int calls = 0;
    run_job(seed, 200, [&] { return calls++ == doomed; }, true);
  }
}

TEST(random_jobs_never_corrupt_a_tensor) {
  std::uint64_t moves = 0;
  std::uint64_t waits = 0;
  std::uint64_t loans = 0;
  for (std::uint64_t seed = 0; seed < seed_count(); ++seed) {
    const Activity activity = run_job(seed, 3000, [] { return false; });
    moves += activity.pages_moved;
    waits += activity.stream_waits;
    loans += activity.loans_repeated;
  }
  EXPECT(moves > 1000 && waits > 100 && loans > 100);
}

TEST(a_random_job_survives_each_even_driver_call_failing) { fail_calls_in_turn(0, 0); }
TEST(a_random_job_survives_each_odd_driver_call_failing) { fail_calls_in_turn(0, 1); }
TEST(another_random_job_survives_each_even_driver_call_failing) { fail_calls_in_turn(16, 0); }
TEST(another_random_job_survives_each_odd_driver_call_failing) { fail_calls_in_turn(16, 1); }

TEST(random_jobs_survive_failures_on_top_of_failures) {
  for (std::uint64_t seed = 0; seed < seed_count(); ++seed) {
    std::mt19937_64 random(seed);
    int calls = 0;
    run_job(seed, 1500, [&] { return ++calls > 50 && random() % 12 == 0; });
    EXPECT(calls > 500);
  }
}

TEST(threads_share_a_pool) {
  for (std::uint64_t seed = 0; seed < seed_count() / 4; ++seed) {
    Rig rig(device_of((256 * kMiB) << (seed % 2)));
    std::array<std::future<void>, 4> threads;
    for (std::uint64_t number = 0; number < 4; ++number) {
      threads.at(number) = std::async(std::launch::async, [&rig, seed, number] {
        RandomJob job(rig, {(seed * 4) + number, number, number < 2});
        for (int step = 0; step < 1500; ++step) {
          job.step();
          if (step % 64 == 0) rig.pool.check_invariants();
        }
        job.finish();
      });
    }
    for (auto& thread : threads) thread.get();
    rig.finish();
  }
}

TEST(threads_free_what_others_allocated) {
  Rig rig(kGiB);
  std::vector<Range> blocks(4000);
  for (Range& block : blocks) block = rig.allocate(64 * kKiB);
  std::array<std::future<void>, 4> threads;
  for (std::size_t first = 0; first < 4; ++first) {
    threads.at(first) = std::async(std::launch::async, [&, first] {
      for (std::size_t at = first; at < blocks.size(); at += 4) {
        rig.free(blocks[at]);
        rig.free(rig.allocate(at * 512));
      }
    });
  }
  for (auto& thread : threads) thread.get();
  EXPECT_EQ(rig.pool.stats().live_blocks.all.current, 0);
  rig.finish();
}

}  // namespace
}  // namespace torch_pool::testing
