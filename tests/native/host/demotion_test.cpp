#include "rig.h"

namespace torch_pool::testing {
namespace {

constexpr Settings kOffloading{.offload = Quantity{kGiB}};

std::vector<Address> starts_of(const std::vector<Range>& blocks) {
  std::vector<Address> starts(blocks.size());
  std::ranges::transform(blocks, starts.begin(), &Range::start);
  return starts;
}

Bytes on_host(Rig& rig, Range block) { return rig.pool.demotion().on_host(block.start); }

Bytes demote(Rig& rig, const std::vector<Range>& cold, Bytes size = kUnlimited) {
  const Bytes moved = rig.pool.demotion().demote(starts_of(cold), size, {});
  rig.pool.check_invariants();
  return moved;
}

/// Returns the bytes that are still on the host.
Bytes promote(Rig& rig) {
  rig.pool.demotion().promote_all({}, true);
  return rig.pool.room().read().on_host;
}

TEST(only_the_pages_that_have_changed_are_copied_again) {
  Rig rig(kGiB, kOffloading);
  const std::vector<Range> blocks{rig.stamp(32 * kMiB, 1), rig.stamp(32 * kMiB, 2)};
  int copies = 0;
  rig.device->set_onlooker([&](std::string_view call) { copies += call == "copy" ? 1 : 0; });
  const auto copies_to_leave = [&] {
    EXPECT_EQ(promote(rig), 0);
    const int before = copies;
    EXPECT_EQ(demote(rig, blocks), 64 * kMiB);
    return copies - before;
  };
  EXPECT_EQ(copies_to_leave(), 2);
  EXPECT_EQ(copies_to_leave(), 0);
  EXPECT_EQ(promote(rig), 0);
  const Address changed = blocks[1].start + (17 * kMiB);
  rig.device->fill(kSide, {changed, 1}, 9);
  EXPECT_EQ(copies_to_leave(), 1);
  EXPECT(byte_on(*rig.device, changed) == 9 && rig.holds(blocks[0], 1));
  rig.device->set_onlooker({});
  rig.finish();
}

TEST(a_kept_copy_counts_for_nothing_once_its_page_has_served_another_block) {
  Rig rig(kGiB, kOffloading);
  const std::vector<Range> blocks{rig.stamp(32 * kMiB, 1), rig.stamp(32 * kMiB, 2)};
  for (const std::size_t at : {0, 1, 0}) {
    EXPECT_EQ(demote(rig, {blocks[at]}), 32 * kMiB);
    EXPECT(rig.holds(blocks[0], 1) && rig.holds(blocks[1], 2) && promote(rig) == 0);
  }
  rig.finish();
}

TEST(a_demoted_block_keeps_its_address_and_what_is_written_to_it) {
  Rig rig(kGiB, kOffloading);
  const Range hot = rig.stamp(32 * kMiB, 1);
  const Range cold = rig.stamp(200 * kMiB, 2);
  EXPECT_EQ(demote(rig, {cold}), 200 * kMiB);
  EXPECT(rig.device->used() == 32 * kMiB && rig.holds(cold, 2) && on_host(rig, hot) == 0);
  rig.device->fill(kSide, {cold.start, 1}, 9);
  EXPECT_EQ(promote(rig), 0);
  EXPECT(byte_on(*rig.device, cold.start) == 9 && on_host(rig, cold) == 0);
  const std::uint64_t created = rig.activity().pages_created;
  EXPECT(demote(rig, {cold}) == 200 * kMiB && rig.activity().pages_created == created);
  rig.finish();
}

TEST(only_as_much_as_was_asked_for_is_demoted_and_the_coldest_goes_first) {
  Rig rig(kGiB, kOffloading);
  const std::vector<Range> blocks{rig.stamp(32 * kMiB, 1), rig.stamp(32 * kMiB, 2),
                                  rig.stamp(32 * kMiB, 3)};
  EXPECT_EQ(demote(rig, {blocks[2], blocks[0], blocks[1]}, 40 * kMiB), 40 * kMiB);
  EXPECT(on_host(rig, blocks[2]) == 32 * kMiB && on_host(rig, blocks[0]) == 8 * kMiB);
  EXPECT_EQ(on_host(rig, blocks[1]), 0);
  rig.finish();
}

TEST(a_page_stays_while_a_block_in_it_is_warm_or_shared) {
  Rig rig(kGiB, kOffloading);
  const Range first = rig.stamp(3 * kMiB, 1);
  const Range second = rig.stamp(3 * kMiB, 2);
  const Range shared = rig.stamp(4 * kMiB, 3);
  EXPECT(rig.pool.exports().share(shared.start));
  EXPECT_EQ(demote(rig, {first, shared}), 2 * kMiB);
  EXPECT_EQ(demote(rig, {first, second, shared}), 4 * kMiB);
  rig.finish();
}

TEST(no_new_block_lands_on_a_demoted_page) {
  Rig rig(kGiB, kOffloading);
  const Range kept = rig.stamp(kKiB, 1);
  const Range dropped = rig.stamp(kKiB, 2);
  EXPECT_EQ(demote(rig, {kept, dropped}), 2 * kMiB);
  rig.free(dropped);
  rig.pool.check_invariants();
  const Range fresh = rig.stamp(kKiB, 3);
  EXPECT(fresh.start - kept.start >= 2 * kMiB && rig.held() == 2 * kMiB && rig.holds(kept, 1));
  rig.free(kept);
  rig.pool.trim({});
  EXPECT_EQ(rig.device->used_on_host(), 0);
  rig.finish();
}

TEST(arranging_swaps_one_model_for_another) {
  Rig rig(64 * kMiB, kOffloading);
  const Range first = rig.stamp(48 * kMiB, 1);
  const Range second = rig.stamp(48 * kMiB, 2);
  for (int round = 0; round < 6; ++round) {
    const auto [idle, running] =
        round % 2 == 0 ? std::pair{first, second} : std::pair{second, first};
    rig.pool.demotion().arrange(starts_of({idle, running}), 40 * kMiB, {});
    rig.pool.check_invariants();
    EXPECT(on_host(rig, running) == 0 && on_host(rig, idle) >= 40 * kMiB);
    EXPECT(rig.holds(first, 1) && rig.holds(second, 2));
  }
  EXPECT(rig.warnings.empty());
  rig.finish();
}

TEST(demotion_keeps_to_the_limit_and_to_the_hosts_memory) {
  Rig rig(kGiB, {.offload = Quantity{24 * kMiB}});
  const Range block = rig.stamp(400 * kMiB, 1);
  EXPECT(demote(rig, {block}) == 24 * kMiB && demote(rig, {block}) == 0);
  rig.device->set_host_capacity((256 + 24 + 150) * kMiB);
  EXPECT_EQ(rig.pool.demotion().demote_any(kUnlimited, false, {}), 128 * kMiB);
  EXPECT(rig.holds(block, 1));
  rig.finish();
}

TEST(demotion_gives_up_no_reserved_page) {
  Rig rig(64 * kMiB, kOffloading);
  rig.pool.reserve(64 * kMiB);
  const Range cold = rig.stamp(48 * kMiB, 1);
  EXPECT_EQ(rig.pool.demotion().demote_any(kUnlimited, false, {}), 0);
  EXPECT(demote(rig, {cold}) == 48 * kMiB && !rig.device->set_neighbour(2 * kMiB));
  const Range hot = rig.stamp(64 * kMiB, 2);
  EXPECT(on_host(rig, hot) == 0 && rig.holds(cold, 1) && rig.holds(hot, 2));
  rig.pool.unreserve(64 * kMiB);
  rig.finish();
}

TEST(a_block_is_demoted_during_a_capture_and_does_not_come_back_until_after) {
  Rig rig(kGiB, kOffloading);
  const Range cold = rig.stamp(8 * kMiB, 1);
  Capture capture(rig, {1, 0});
  EXPECT_EQ(demote(rig, {cold}), 8 * kMiB);
  EXPECT_EQ(promote(rig), 8 * kMiB);
  EXPECT(capture.end() && rig.holds(cold, 1));
  rig.pool.private_pools().release({1, 0});
  rig.finish();
}

TEST(offloading_that_makes_no_room_gives_way_to_spilling) {
  struct Boastful final : Offloading {
    bool shed(Bytes /*size*/, ShedFor /*reason*/, const Caller& /*caller*/) override {
      return ++calls < 1000;
    }
    void before_request(const Request& /*request*/) override {}
    void after_request(const Request& /*request*/, Range /*block*/) override {}
    bool keeps_host_memory() override { return false; }
    int calls = 0;
    void keep_tape() override {}
    [[nodiscard]] bool is_replaying() const override { return false; }
  } offloading;
  Pool pool(std::make_shared<SimDriver>(device_of(64 * kMiB)), kOffloading,
            {.offloading = [&] { return &offloading; }});
  std::ignore = pool.allocate({48 * kMiB});
  const Bytes spilled = pool.demotion().on_host(pool.allocate({24 * kMiB}).block.start);
  EXPECT(offloading.calls > 0 && offloading.calls < 1000 && spilled > 0);
  EXPECT_EQ(pool.stats().activity.bytes_spilled, spilled);
}

TEST(demoting_and_promoting_survive_each_driver_call_failing) {
  for (const Bytes reserved : {Bytes{0}, 32 * kMiB}) {
    fail_each_call(kGiB, kOffloading, [&](Rig& rig, const auto& with_failure) {
      rig.pool.reserve(reserved);
      const std::vector<Range> blocks{rig.stamp(20 * kMiB, 1), rig.stamp(kKiB, 2)};
      with_failure([&] {
        rig.pool.demotion().demote(starts_of(blocks), kUnlimited, {});
        promote(rig);
      });
      EXPECT(rig.holds(blocks[0], 1) && rig.holds(blocks[1], 2));
      EXPECT(promote(rig) == 0 && rig.holds(blocks[0], 1));
      rig.pool.unreserve(reserved);
    });
  }
}

TEST(the_host_heap_reuses_a_range_only_after_its_users_and_gives_all_back) {
  Rig rig(kGiB, {.offload = Quantity{8 * kMiB}});
  HostHeap& heap = rig.pool.host_heap();
  for (int round = 0; round < 2; ++round) {
    const Range first{heap.take(5 * kMiB, kSide).value_or(Address{}), 5 * kMiB};
    EXPECT(!heap.take(5 * kMiB, kSide));
    rig.device->launch(kMain, first, 1);
    heap.put(first, {std::make_shared<Event>(*rig.device, rig.device->record_event(kMain))});
    const Range second{heap.take(7 * kMiB, kSide).value_or(Address{}), 7 * kMiB};
    EXPECT(second.start == first.start);
    rig.device->launch(kSide, second, 2);
    heap.put(second, {});
    rig.device->synchronize();
    heap.shrink();
    EXPECT_EQ(heap.size(), 0);
  }
  rig.finish();
}

}  // namespace
}  // namespace torch_pool::testing
