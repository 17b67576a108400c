// While one thread is inside the driver, the others go on.

#include <future>
#include <latch>
#include <set>

#include "pinned/pinned_pool.h"
#include "rig.h"

namespace torch_pool::testing {
namespace {

constexpr Stream kBystander{103};

/// Holds open each driver call that `work` makes, until `bystander` has run on another thread.
/// Returns the names of the calls.
std::set<std::string> hold_each_call(SimDriver& device, const std::function<void()>& bystander,
                                     const std::function<void()>& work) {
  std::set<std::string> calls;
  std::vector<std::future<void>> runs;
  std::vector<std::string> blocked;
  device.set_onlooker([&, worker = std::this_thread::get_id()](std::string_view call) {
    if (std::this_thread::get_id() != worker || !blocked.empty()) return;
    calls.emplace(call);
    runs.push_back(std::async(std::launch::async, bystander));
    if (runs.back().wait_for(std::chrono::seconds(30)) != std::future_status::ready) {
      blocked.emplace_back(call);
    }
  });
  work();
  device.set_onlooker({});
  for (std::future<void>& run : runs) run.get();
  if (!blocked.empty()) fail("another thread waited for " + blocked.front());
  return calls;
}

void use_every_feature(Rig& rig) {
  const std::vector<Range> kept = rig.fragment(4, 8 * kMiB);
  const Range moved = rig.use(24 * kMiB);
  rig.also_use(moved, kSide);
  rig.free(moved);
  rig.free(rig.use(40 * kMiB, kThird));
  rig.free(rig.use(4 * kMiB, kMain, Backing::plain));
  rig.pool.trim({});
  rig.pool.reserve(24 * kMiB);
  rig.pool.unreserve(24 * kMiB);
  const Share share = rig.pool.exports().share(kept[0].start).value_or(Share{});
  EXPECT(rig.pool.exports().descriptor_of(share.pages.at(0)).is_open());

  const Tag region = make_tag("held");
  const Range paused = rig.stamp(4 * kMiB, 1, region);
  rig.pool.pause(region, Contents::keep);
  rig.pool.resume(region);
  rig.pool.release_pause_memory();
  rig.device->set_saboteur([](std::string_view call) {
    if (call == "create_host_page") throw DriverError("so that the pause pins memory instead");
  });
  rig.pool.pause(region, Contents::keep);
  rig.device->set_saboteur({});
  rig.pool.resume(region);
  rig.pool.release_pause_memory();
  Capture capture(rig, {1, 0});
  rig.free(rig.allocate(4 * kMiB, kSide));
  EXPECT(capture.end());
  rig.pool.private_pools().release({1, 0});

  const Range spike = rig.use(32 * kMiB);
  const Range spilled = rig.stamp(16 * kMiB, 2);
  rig.free(spike);
  EXPECT(rig.pool.unspill() > 0 && rig.holds(spilled, 2) && rig.holds(paused, 1));
}

TEST(threads_hit_free_and_read_statistics_while_any_driver_call_is_held_open) {
  Rig rig(64 * kMiB, {.slack = 0, .spill = Quantity{64 * kMiB}});
  // A free block between two live ones, which no trim can take away.
  rig.allocate(512, kBystander);
  const Range gap = rig.allocate(512, kBystander);
  rig.allocate(2 * kKiB, kBystander);
  rig.free(gap);
  const auto bystander = [&] {
    const Range block = rig.allocate(512, kBystander);
    EXPECT(block.start == gap.start);
    rig.free(block);
    EXPECT(rig.pool.stats().live_bytes.all.current > 0 && rig.pool.account().held > 0);
    EXPECT(rig.pool.survey().held_bytes.all.current > 0 && !rig.pool.snapshot().segments.empty());
  };
  const auto calls = hold_each_call(*rig.device, bystander, [&] { use_every_feature(rig); });
  for (const char* call : {"reserve_addresses", "free_addresses",
                           "create_page",       "create_host_page",
                           "release_page",      "map",
                           "grant_access",      "unmap",
                           "export_page",       "allocate_segment",
                           "free_segment",      "allocate_pinned",
                           "free_pinned",       "record_event",
                           "stream_wait",       "host_wait",
                           "synchronize",       "is_capturing",
                           "free_memory",       "copy"}) {
    if (!calls.contains(call)) fail(std::string(call).append(" was never held open"));
  }
  rig.finish();
}

TEST(threads_use_pinned_memory_while_any_driver_call_is_held_open) {
  auto device = std::make_shared<SimDriver>(device_of(kGiB));
  const Use use{device.get(), kSide};
  PinnedPool pool({[&] { return device; }, [&] { return use; }});
  std::ignore = pool.allocate(512);
  const auto bystander = [&] {
    EXPECT(pool.free(pool.allocate(512)) && pool.stats().segments.current > 0);
  };
  const auto calls = hold_each_call(*device, bystander, [&] {
    const Address block = pool.allocate(8 * kMiB);
    EXPECT(pool.record_use(block, use) && pool.free(block));
    pool.trim();
  });
  EXPECT(calls.contains("allocate_pinned") && calls.contains("free_pinned"));
}

/// Runs `work` on another thread, and keeps that inside its first `call` until `release`.
class HeldCall {
 public:
  HeldCall(SimDriver& device, std::string_view call, const std::function<void()>& work) {
    device.set_onlooker([this, call](std::string_view name) {
      if (name != call || taken_.exchange(true)) return;
      entered_.count_down();
      released_.wait();
    });
    worker_ = std::async(std::launch::async, work);
    entered_.wait();
  }

  void release() {
    released_.count_down();
    worker_.get();
  }

 private:
  std::atomic<bool> taken_{false};
  std::latch entered_{1};
  std::latch released_{1};
  std::future<void> worker_;
};

TEST(threads_grow_side_by_side_and_within_the_budget) {
  Rig rig(kGiB, {.budget = Quantity{100 * kMiB}});
  HeldCall held(*rig.device, "create_page", [&] { rig.allocate(60 * kMiB); });
  rig.allocate(40 * kMiB, kSide);
  rig.pool.check_invariants();
  auto third = std::async(std::launch::async, [&] { rig.allocate(2 * kMiB, kThird); });
  held.release();
  EXPECT_THROWS(OutOfMemory, third.get(), "100.00 MiB allowed");
  EXPECT_EQ(rig.pool.stats().held_bytes.all.peak, 100 * kMiB);
  rig.device->set_onlooker({});
  rig.finish();
}

TEST(threads_do_not_run_out_of_memory_that_another_is_giving_back) {
  Rig rig(kGiB);
  rig.free(rig.use(kGiB));
  HeldCall held(*rig.device, "release_page", [&] { rig.pool.trim({}); });
  auto request = std::async(std::launch::async, [&] { return rig.allocate(kGiB).size; });
  const bool waited =
      request.wait_for(std::chrono::milliseconds(50)) == std::future_status::timeout;
  held.release();
  EXPECT(request.get() == kGiB && waited);
  rig.device->set_onlooker({});
  rig.finish();
}

TEST(threads_allocate_and_free_beside_a_pause_of_everything) {
  Rig rig(256 * kMiB);
  const Range kept = rig.stamp(6 * kMiB, 7);
  std::atomic<bool> done{false};
  std::atomic<int> served{0};
  std::atomic<int> refused{0};
  const auto work = [&](Stream stream, Tag region) {
    std::deque<Range> blocks;
    for (Bytes round = 1; !done; ++round, std::this_thread::yield()) {
      try {
        blocks.push_back(
            rig.pool.allocate({round * 7919 * 512 % (5 * kMiB), {stream}, Backing::paged, region})
                .block);
        ++served;
      } catch (const PauseError&) {
        ++refused;
      }
      if (blocks.size() <= round % 4) continue;
      if (round % 3 == 0) rig.pool.record_stream(blocks.front().start, *rig.device, kBystander);
      rig.free(blocks.front());
      blocks.pop_front();
    }
  };
  std::array workers{std::async(std::launch::async, work, kSide, nullptr),
                     std::async(std::launch::async, work, kThird, make_tag("beside a pause"))};
  const auto rises = [](const std::atomic<int>& count) {
    for (const int before = count; count < before + 8;) std::this_thread::yield();
  };
  Bytes held_while_paused = 0;
  for (int round = 0; round < 20; ++round) {
    rises(served);
    rig.pool.pause(nullptr, Contents::keep);
    rises(refused);
    held_while_paused += rig.held();
    rig.pool.resume(nullptr);
  }
  done = true;
  for (auto& worker : workers) worker.get();
  EXPECT(held_while_paused == 0 && rig.holds(kept, 7));
  rig.finish();
}

}  // namespace

}  // namespace torch_pool::testing
