#include <filesystem>
#include <fstream>

#include "guarded.h"

namespace torch_pool::testing {
namespace {

constexpr Settings kSpilling{.spill = Quantity{64 * kMiB}};

Bytes spilled(Rig& rig) { return rig.pool.survey().spilled_bytes.current; }

TEST(only_the_shortfall_spills_and_one_warning_says_so) {
  Rig rig(64 * kMiB, kSpilling);
  const std::vector<Range> kept = rig.fragment(8, 8 * kMiB);
  const Range block = rig.stamp(42 * kMiB, 7);
  EXPECT(spilled(rig) == 10 * kMiB && rig.held() == 64 * kMiB && rig.holds(block, 7));
  const Range small = rig.stamp(100, 8);
  rig.stamp(100, 9);
  EXPECT(spilled(rig) == 12 * kMiB && rig.holds(small, 8));
  EXPECT(rig.warnings.size() == 1 &&
         rig.warnings[0].find("spilled 10.00 MiB") != std::string::npos);
  rig.finish();
}

TEST(a_free_host_page_serves_only_a_request_that_must_spill) {
  Rig rig(64 * kMiB, kSpilling);
  rig.free(rig.use(96 * kMiB));
  EXPECT(spilled(rig) == 0 && rig.device->used_on_host() == 32 * kMiB);
  const std::uint64_t created = rig.activity().pages_created;
  const Range fits = rig.use(64 * kMiB);
  EXPECT_EQ(spilled(rig), 0);
  rig.use(16 * kMiB);
  EXPECT(spilled(rig) == 16 * kMiB && rig.activity().pages_created == created);
  rig.free(fits);
  rig.use(8 * kMiB);
  EXPECT_EQ(spilled(rig), 16 * kMiB);
  rig.finish();
}

TEST(memory_of_other_streams_is_used_before_any_spills) {
  Rig rig(64 * kMiB, kSpilling);
  rig.free(rig.use(32 * kMiB, kSide));
  const Range shared = rig.use(32 * kMiB);
  rig.also_use(shared, kThird);
  rig.free(shared);
  rig.use(72 * kMiB);
  EXPECT_EQ(spilled(rig), 8 * kMiB);
  rig.finish();
}

TEST(the_limit_and_the_hosts_memory_give_the_ordinary_error) {
  Rig rig(64 * kMiB, kSpilling);
  rig.use(100 * kMiB);
  EXPECT_THROWS(OutOfMemory, rig.use(40 * kMiB), "Spilling is limited to 64.00 MiB");
  rig.device->set_host_capacity((256 + 36 + 8) * kMiB);
  EXPECT_THROWS(OutOfMemory, rig.use(10 * kMiB), "The host has too little free memory");
  rig.use(8 * kMiB);
  EXPECT_EQ(rig.device->used_on_host(), 44 * kMiB);
  EXPECT_EQ(rig.pool.largest_request(kMain), 0);
  rig.finish();
}

TEST(graphs_and_plain_memory_never_spill) {
  Rig rig(64 * kMiB, kSpilling);
  rig.use(60 * kMiB);
  EXPECT_THROWS(OutOfMemory, rig.use(8 * kMiB, kMain, Backing::plain), "out of memory");
  Capture capture(rig, {1, 0});
  EXPECT_THROWS(OutOfMemory, rig.allocate(8 * kMiB, kSide), "out of memory");
  rig.free(rig.use(8 * kMiB));
  EXPECT(capture.end());
  rig.pool.private_pools().release({1, 0});
  rig.finish();
}

TEST(a_device_without_host_pages_says_so_at_its_first_use) {
  Rig rig(64 * kMiB, kSpilling);
  rig.device->set_saboteur([](std::string_view call) {
    if (call == "create_host_page") throw DriverError("no", DriverError::Cause::unsupported);
  });
  rig.use(kMiB);
  EXPECT(rig.warnings.size() == 1 && rig.warnings[0].find("cannot spill") != std::string::npos);
  EXPECT_THROWS(OutOfMemory, rig.use(64 * kMiB), "out of memory");
  EXPECT_EQ(rig.warnings.size(), 1);
  rig.finish();
}

TEST(unspilling_keeps_addresses_and_contents_and_uses_reserved_pages) {
  Rig rig(64 * kMiB, kSpilling);
  rig.pool.reserve(64 * kMiB);
  const Range spike = rig.use(56 * kMiB);
  const Range survivor = rig.stamp(40 * kMiB, 5);
  EXPECT_EQ(rig.pool.unspill(), 0);
  rig.free(spike);
  const Range other = rig.use(40 * kMiB);
  EXPECT(rig.pool.unspill() == 16 * kMiB && spilled(rig) == 16 * kMiB);
  rig.free(other);
  EXPECT(rig.pool.unspill() == 16 * kMiB && rig.device->used_on_host() == 0);
  EXPECT(rig.holds(survivor, 5) && rig.held() == 64 * kMiB);
  rig.pool.unreserve(64 * kMiB);
  rig.finish();
}

TEST(spilling_survives_each_driver_call_failing) {
  fail_each_call(32 * kMiB, kSpilling, [](Rig& rig, const auto& with_failure) {
    const Range kept = rig.stamp(8 * kMiB, 1);
    rig.free(rig.use(16 * kMiB, kSide));
    with_failure([&] { std::ignore = rig.allocate(40 * kMiB); });
    EXPECT(rig.holds(kept, 1));
  });
}

TEST(unspilling_survives_each_driver_call_failing) {
  fail_each_call(32 * kMiB, kSpilling, [](Rig& rig, const auto& with_failure) {
    rig.pool.reserve(28 * kMiB);
    const Range spike = rig.use(28 * kMiB);
    const Range survivor = rig.stamp(20 * kMiB, 3);
    rig.free(spike);
    with_failure([&] { rig.pool.unspill(); });
    EXPECT(rig.holds(survivor, 3));
    rig.pool.unspill();
    EXPECT(rig.holds(survivor, 3) && spilled(rig) == 0);
    rig.pool.unreserve(28 * kMiB);
  });
}

TEST(threads_give_idle_host_pages_back_once_the_device_is_done) {
  Guarded rig({.spill = Quantity{kGiB}});
  const Address block = rig.memory.allocate(kGiB + (8 * kMiB), kMain);
  rig.device->launch(kMain, {block + kGiB, kMiB}, 1);
  rig.memory.free(block);
  std::this_thread::sleep_for(std::chrono::milliseconds(400));
  EXPECT_EQ(rig.device->used_on_host(), 8 * kMiB);
  rig.device->advance(kMain, 1);
  EXPECT(soon([&] { return rig.device->used_on_host() == 0; }));
}

TEST(the_tightest_control_group_limits_the_hosts_memory) {
  namespace fs = std::filesystem;
  const fs::path root = fs::temp_directory_path() / ("torch_pool-" + std::to_string(getpid()));
  const auto write = [&](const std::string& path, const std::string& text) {
    fs::create_directories((root / path).parent_path());
    std::ofstream(root / path) << text;
  };
  EXPECT_EQ(read_host_memory(root).free, kUnlimited);
  write("proc/meminfo", "MemTotal:  8000 kB\nMemFree:  1 kB\nMemAvailable:  4000 kB\n");
  write("proc/self/cgroup", "0::/pod/job\n");
  write("sys/fs/cgroup/pod/job/memory.max", "max\n");
  EXPECT_EQ(read_host_memory(root).free, 4000 * kKiB);
  write("sys/fs/cgroup/pod/memory.max", "9000\n");
  write("sys/fs/cgroup/pod/memory.current", "7000\n");
  write("sys/fs/cgroup/pod/memory.stat", "anon 6000\ninactive_file 600\nactive_file 400\n");
  EXPECT(read_host_memory(root).free == 3000 && read_host_memory(root).total == 9000);
  EXPECT_EQ(read_host_memory(root, 1000).free, 2000);
  write("proc/self/cgroup", "5:cpu:/\n4:memory:/docker/unseen\n");
  write("sys/fs/cgroup/memory/memory.limit_in_bytes", "5000\n");
  write("sys/fs/cgroup/memory/memory.usage_in_bytes", "4500\n");
  EXPECT_EQ(read_host_memory(root).free, 500);
  fs::remove_all(root);
}

}  // namespace
}  // namespace torch_pool::testing
