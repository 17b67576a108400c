// Reservations, headroom, recovery and the guard's threads. tests/control/test_guard.py covers the
// rest.

#include <future>

#include "guarded.h"

namespace torch_pool::testing {
namespace {

TEST(reserved_pages_serve_every_kind_of_request_and_are_never_released) {
  Rig rig(kGiB);
  rig.pool.reserve(512 * kMiB);
  EXPECT(rig.device->set_neighbour(512 * kMiB));
  const Activity reserved = rig.activity();
  EXPECT_EQ(reserved.pages_created, 256);
  Capture capture(rig, {1, 0});
  rig.free(rig.allocate(100 * kMiB, kSide));
  EXPECT(capture.end());
  rig.pool.private_pools().release({1, 0});
  std::vector<Range> blocks = rig.fragment(20, 14 * kMiB);
  blocks.push_back(rig.use(100, kSide));
  blocks.push_back(rig.use(370 * kMiB, kThird));
  EXPECT_THROWS(OutOfMemory, rig.use(2 * kMiB), "512.00 MiB is reserved");
  for (const Range& block : blocks) rig.free(block);
  EXPECT_THROWS(OutOfMemory, rig.use(8 * kMiB, kMain, Backing::plain), "reserve less");
  rig.pool.trim({});
  EXPECT(rig.activity().pages_created == 256 && rig.activity().pages_released == 0);
  rig.pool.unreserve(512 * kMiB);
  rig.finish();
}

TEST(inherited_memory_counts_against_the_budget_until_it_is_released) {
  Bytes idle = 0;
  Pool* self = nullptr;
  const auto release = [&] {
    self->set_inherited(self->account().inherited - idle);
    return std::exchange(idle, 0) > 0;
  };
  Pool pool(std::make_shared<SimDriver>(device_of(kGiB)), {.budget = Quantity{500 * kMiB}},
            {.release_inherited = release});
  self = &pool;
  pool.set_inherited(400 * kMiB);
  EXPECT_THROWS(OutOfMemory, std::ignore = pool.allocate({200 * kMiB}), "hold another 400.00 MiB");
  EXPECT_THROWS(OutOfMemory, std::ignore = pool.allocate({200 * kMiB}), "budget=600MiB covers");
  idle = 100 * kMiB;
  EXPECT_EQ(pool.allocate({200 * kMiB}).held, 200 * kMiB);
  EXPECT_THROWS(OutOfMemory, pool.reserve(400 * kMiB), "raise the budget");
  idle = 200 * kMiB;
  pool.reserve(400 * kMiB);
  EXPECT_EQ(pool.stats().inherited_bytes, 100 * kMiB);
}

TEST(a_reservation_is_all_or_nothing_whichever_call_fails) {
  fail_each_call(kGiB, {}, [](Rig& rig, const auto& with_failure) {
    rig.use(2 * kMiB);
    const bool made = with_failure([&] { rig.pool.reserve(18 * kMiB); });
    EXPECT_EQ(rig.device->used(), made ? 18 * kMiB : 2 * kMiB);
    EXPECT_EQ(rig.pool.account().reserved, made ? 18 * kMiB : 0);
    if (made) rig.pool.unreserve(18 * kMiB);
  });
}

TEST(a_reservation_holds_without_virtual_memory) {
  DeviceTraits traits = device_of(kGiB);
  traits.has_virtual_memory = false;
  Rig rig(traits);
  rig.pool.reserve(500 * kMiB);
  rig.free(rig.use(500 * kMiB));
  rig.pool.trim({});
  EXPECT_EQ(rig.device->used(), 500 * kMiB);
}

TEST(the_reserve_setting_applies_to_the_first_device_used) {
  const Settings settings{.reserve = Quantity{0, 0.5}};
  const Guard::Surroundings process;
  Guarded first(settings, process);
  Guarded second(settings, process);
  std::ignore = second.memory.allocate(1, kMain);
  std::ignore = first.memory.allocate(1, kMain);
  EXPECT(second.device->used() == 512 * kMiB && first.device->used() == 2 * kMiB);
}

TEST(headroom_is_borrowed_only_when_no_page_can_move) {
  Rig rig(kGiB, {.slack = 0.5, .headroom = Quantity{128 * kMiB}});
  rig.fragment(14, 64 * kMiB);
  rig.use(400 * kMiB);
  EXPECT_EQ(rig.device->free_memory(), 128 * kMiB);
  EXPECT_EQ(rig.pool.largest_request(kMain), 48 * kMiB);
  rig.use(176 * kMiB);
  EXPECT_EQ(rig.device->free_memory(), 0);
  rig.finish();
}

TEST(threads_give_headroom_back_once_the_fence_passes) {
  Guarded job({.headroom = Quantity{128 * kMiB}});
  const Address filler = job.memory.allocate(kGiB, kMain);
  job.device->launch(kMain, {filler, kGiB}, 1);
  job.memory.free(filler);
  EXPECT_EQ(job.device->free_memory(), 0);
  job.device->advance(kMain, 1);
  EXPECT(soon([&] { return job.device->free_memory() == 128 * kMiB; }));
  EXPECT_EQ(job.guard->pool().stats().activity.host_waits, 0);
}

TEST(a_free_during_a_capture_repays_headroom_afterwards) {
  Rig rig(kGiB, {.headroom = Quantity{128 * kMiB}});
  const Range filler = rig.allocate(kGiB);
  Capture capture(rig, {1, 0});
  rig.free(filler);
  EXPECT(!rig.pool.repay_headroom() && capture.end());
  EXPECT_EQ(rig.device->free_memory(), 128 * kMiB);
}

TEST(the_error_names_the_remedy_that_fits) {
  Rig rig(kGiB);
  rig.free(rig.use(kGiB));
  const std::vector<Range> kept = rig.fragment(200, 4 * kMiB);
  EXPECT_THROWS(OutOfMemory, rig.use(400 * kMiB), "400.00 MiB stranded");
  EXPECT_THROWS(OutOfMemory, rig.use(400 * kMiB), "page_size=2MiB");
  EXPECT_THROWS(OutOfMemory, rig.use(700 * kMiB), "smaller batch");
  EXPECT_THROWS(OutOfMemory, rig.use(2 * kGiB), "larger than the device");
  for (const Range& block : kept) rig.free(block);
  rig.use(100 * kMiB);
  rig.use(20 * kMiB);
  rig.set_limit(200 * kMiB);
  EXPECT_THROWS(OutOfMemory, rig.use(100 * kMiB),
                "Largest live blocks: 100.00 MiB, 20.00 MiB. The request is 20.00 MiB short. The "
                "device has room");
  rig.set_limit(kGiB);
  rig.device->set_neighbour(800 * kMiB);
  EXPECT_THROWS(OutOfMemory, rig.use(200 * kMiB), "800.00 MiB by other processes");
  EXPECT_THROWS(OutOfMemory, rig.use(200 * kMiB), "on_oom=wait_and_retry");
}

TEST(threads_race_over_reservations_hooks_budgets_and_listeners) {
  Guarded job({.headroom = Quantity{256 * kMiB}, .on_oom = OomPolicy::wait_and_retry});
  Guard& guard = *job.guard;
  guard.start_listening();
  guard.start_watchdog(100 * kMiB, Seconds(0.001));
  std::atomic<int> changes{0};
  const auto listener = std::async(std::launch::async, [&] {
    while (guard.next_pressure()) ++changes;
  });
  const auto work = [&](Stream stream) {
    for (Bytes round = 0; round < 60; ++round) {
      const auto hook = std::make_shared<OomHook>(OomHook{[&] {
        std::ignore = message_of<Error>([&] { return guard.pool().allocate({kGiB + 1}); });
      }});
      guard.recovery().add(hook);
      const Scopes::Id scope = guard.scopes().open();
      const Reservations::Id reserved = guard.reservations().make(50 * kMiB, Seconds(60), stream);
      const Range block{job.memory.allocate((400 + round) * kMiB, stream), 400 * kMiB};
      job.device->launch(stream, block, (raw(stream) << 16U) + round);
      guard.configure([&](Settings& s) { s.budget = Quantity{(1000 + round) * kMiB}; }, stream);
      EXPECT_LE(block.size, guard.scopes().read(scope).peak);
      job.memory.free(block.start);
      guard.scopes().close(scope);
      guard.reservations().release(reserved, stream);
      guard.recovery().remove(*hook);
    }
  };
  std::array<std::future<void>, 4> threads;
  for (std::size_t at = 0; at < threads.size(); ++at) {
    threads.at(at) = std::async(std::launch::async, work, Stream{at + 1});
  }
  for (const auto& thread : threads) thread.wait();
  std::ignore = job.memory.allocate(900 * kMiB, kMain);
  const bool heard = soon([&] { return changes > 0; });
  guard.shut_down();
  listener.wait();
  EXPECT(heard);
  for (auto& thread : threads) thread.get();
  job.memory.close();
  guard.pool().check_invariants();
  guard.pool().trim({});
  EXPECT_EQ(job.device->resources(), 0);
}

TEST(the_reserve_setting_of_one_device_applies_though_another_was_used_first) {
  const Guard::Surroundings process;
  Guarded first({}, process);
  Guarded second({}, process);
  std::ignore = first.memory.allocate(1, kMain);
  second.guard->configure([](Settings& settings) { settings.reserve = Quantity{64 * kMiB}; });
  std::ignore = second.memory.allocate(1, kMain);
  EXPECT_EQ(second.guard->pool().account().reserved, 64 * kMiB);
}

TEST(threads_that_allocate_first_at_once_all_find_the_reservation_made) {
  Guarded job({.reserve = Quantity{512 * kMiB}});
  std::array<std::future<Bytes>, 4> threads;
  for (auto& thread : threads) {
    thread = std::async(std::launch::async, [&] {
      std::ignore = job.memory.allocate(100 * kMiB, kMain);
      return job.guard->pool().account().reserved;
    });
  }
  for (auto& thread : threads) EXPECT_EQ(thread.get(), 512 * kMiB);
  EXPECT_EQ(job.device->used(), 512 * kMiB);
}

TEST(threads_let_a_job_keep_headroom_that_it_needs_in_every_step_until_it_goes_quiet) {
  Guarded job({.headroom = Quantity{128 * kMiB}});
  const auto step = [&] {
    job.memory.free(job.memory.allocate(kGiB, kMain));
    return job.guard->pool().stats().activity.driver_calls();
  };
  for (int round = 0; round < 4; ++round) step();
  const std::uint64_t calls = step();
  EXPECT_EQ(step(), calls);
  EXPECT(soon([&] { return job.device->free_memory() == 128 * kMiB; }));
}

TEST(headroom_that_a_plain_segment_borrowed_is_repaid_with_it) {
  Rig rig(kGiB, {.headroom = Quantity{128 * kMiB}});
  rig.device->set_lagging(false);
  rig.free(rig.use(kGiB, kMain, Backing::plain));
  rig.pool.trim({});
  for (int step = 0; step < 3; ++step) rig.free(rig.use(64 * kMiB));
  EXPECT_EQ(rig.activity().pages_released, 0);
}

}  // namespace
}  // namespace torch_pool::testing
