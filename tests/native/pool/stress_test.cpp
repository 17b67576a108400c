// Everything at once. `make stress` runs it for ten million operations.

#include <malloc.h>

#include <filesystem>
#include <future>

#include "guarded.h"
#include "random_job.h"
#include "trace/trace_writer.h"

namespace torch_pool::testing {
namespace {

constexpr std::uint64_t kThreads = 4;

std::ptrdiff_t open_descriptors() {
  return std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {});
}

/// Blocks that a hook lets go of, as a job's cache would be.
class Cache {
 public:
  explicit Cache(Pool& pool) : pool_(pool) {}

  void add(Bytes size) {
    try {
      const Address block = pool_.allocate({size}).block.start;
      const std::scoped_lock lock(mutex_);
      blocks_.push_back(block);
    } catch (const OutOfMemory&) {
      clear();
    }
  }
  void clear() {
    const std::scoped_lock lock(mutex_);
    for (const Address block : std::exchange(blocks_, {})) EXPECT(pool_.free(block));
  }

 private:
  Pool& pool_;
  std::mutex mutex_;
  std::vector<Address> blocks_;
};

void run_jobs(Guard& guard, SimDriver& device, std::uint64_t seed, std::uint64_t operations) {
  Pool& pool = guard.pool();
  Cache cache(pool);
  const auto hook = std::make_shared<OomHook>(OomHook{[&] { cache.clear(); }});
  guard.recovery().add(hook);
  std::shared_mutex world;
  std::array<std::future<void>, kThreads> threads;
  for (std::uint64_t number = 0; number < kThreads; ++number) {
    threads.at(number) = std::async(std::launch::async, [&, number] {
      RandomJob job(pool, device, {(seed * kThreads) + number, number, number < 2, &world});
      for (std::uint64_t step = 0; step < operations / kThreads; ++step) {
        job.step();
        if (step % 256 != 0) continue;
        const std::shared_lock together(world);
        cache.add(5 * kMiB);
        pool.check_invariants();
      }
      job.finish();
    });
  }
  for (auto& thread : threads) thread.get();
  guard.recovery().remove(*hook);
  cache.clear();
}

void give_everything_back(Pool& pool) {
  std::ignore = message_of<PauseError>([&] { return pool.resume(nullptr); });
  pool.observation().exchange_journal(nullptr);
  pool.trim({});
  pool.release_pause_memory();
  pool.check_invariants();
}

void stress(std::uint64_t seed, std::uint64_t operations) {
  const auto device = std::make_shared<SimDriver>(device_of(384 * kMiB));
  device->set_lagging(true);
  Guard guard(device, {.spill = Quantity{128 * kMiB}}, {});
  Pool& pool = guard.pool();
  pool.free(pool.allocate({kMiB}).block.start);
  pool.observation().exchange_journal(std::make_shared<TraceWriter>("/dev/null"));
  std::uint64_t failures = 0;
  device->set_saboteur([&, random = std::mt19937_64(seed)](std::string_view) mutable {
    if (!RandomJob::in_pool || random() % 200 != 0) return;
    ++failures;
    throw DriverError("injected");
  });

  run_jobs(guard, *device, seed, operations);

  device->set_saboteur({});
  give_everything_back(pool);
  const Stats stats = pool.survey();
  EXPECT(failures > 0 && guard.recovery().hooks_run() > 0 && stats.activity.pages_moved > 0);
  EXPECT(stats.spilled_bytes.peak > 0 && stats.paused_bytes.peak > 0 &&
         stats.activity.loans_repeated > 0);
  EXPECT_EQ(device->used() + device->used_on_host(), 0);
  EXPECT_EQ(device->resources(), 0);
  // What stays is an index for each stream in each heap, however long the run was.
  EXPECT_LE(mallinfo2().uordblks, 6 * kMiB);
}

TEST(threads_stress_everything_and_nothing_leaks) {
  const std::ptrdiff_t descriptors = open_descriptors();
  const Bytes heap = mallinfo2().uordblks;
  stress(from_environment("TORCH_POOL_STRESS_SEED", 0),
         from_environment("TORCH_POOL_STRESS_OPERATIONS", 40'000));
  EXPECT_EQ(open_descriptors(), descriptors);
  EXPECT_LE(mallinfo2().uordblks, heap + (64 * kKiB));
}

}  // namespace
}  // namespace torch_pool::testing
