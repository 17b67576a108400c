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

TEST(a_demoted_block_keeps_its_address_and_what_is_written_to_it) {
  Rig rig(kGiB, kOffloading);
  const Range hot = rig.stamp(32 * kMiB, 1);
  const Range cold = rig.stamp(200 * kMiB, 2);
  EXPECT_EQ(demote(rig, {cold}), 200 * kMiB);
  EXPECT(rig.device->used() == 32 * kMiB && rig.holds(cold, 2) && on_host(rig, hot) == 0);
  rig.device->fill(kSide, {cold.start, 1}, 9);
  EXPECT_EQ(rig.pool.promote_all(), 0);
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
  EXPECT_THROWS(Error, rig.pool.exports().share(first.start), "offloaded");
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
  EXPECT_EQ(rig.pool.demote_any(kUnlimited), 128 * kMiB);
  EXPECT(rig.holds(block, 1));
  rig.finish();
}

TEST(demotion_gives_up_no_reserved_page) {
  Rig rig(64 * kMiB, kOffloading);
  rig.pool.reserve(64 * kMiB);
  const Range cold = rig.stamp(48 * kMiB, 1);
  EXPECT_EQ(rig.pool.demote_any(kUnlimited), 0);
  EXPECT(demote(rig, {cold}) == 48 * kMiB && !rig.device->set_neighbour(2 * kMiB));
  const Range hot = rig.stamp(64 * kMiB, 2);
  EXPECT(on_host(rig, hot) == 0 && rig.holds(cold, 1) && rig.holds(hot, 2));
  rig.pool.unreserve(64 * kMiB);
  rig.finish();
}

TEST(nothing_is_demoted_during_a_capture) {
  Rig rig(kGiB, kOffloading);
  const Range cold = rig.stamp(8 * kMiB, 1);
  Capture capture(rig, {1, 0});
  EXPECT_EQ(demote(rig, {cold}), 0);
  EXPECT(capture.end());
  rig.pool.private_pools().release({1, 0});
  rig.finish();
}

TEST(cold_memory_is_shed_before_a_request_spills_and_when_the_budget_falls) {
  Rig rig(64 * kMiB, kOffloading);
  std::vector<Range> cold{rig.stamp(48 * kMiB, 1)};
  rig.pool.set_shedder([&](Bytes size, ShedFor reason) {
    if (reason == ShedFor::request) size = rig.pool.overflow().note_shortage(size);
    return demote(rig, cold, size) > 0;
  });
  const Range hot = rig.stamp(24 * kMiB, 2);
  EXPECT(on_host(rig, hot) == 0 && on_host(rig, cold[0]) <= 16 * kMiB);
  rig.set_limit(32 * kMiB);
  EXPECT(rig.held() <= 32 * kMiB && on_host(rig, hot) == 0);
  EXPECT(on_host(rig, rig.stamp(24 * kMiB, 3)) > 0 && rig.holds(cold[0], 1));
  rig.finish();
}

TEST(a_shedder_that_makes_no_room_gives_way_to_spilling) {
  Rig rig(64 * kMiB, kOffloading);
  rig.stamp(48 * kMiB, 1);
  int calls = 0;
  rig.pool.set_shedder([&](Bytes, ShedFor) { return ++calls < 1000; });
  const Range spilled = rig.stamp(24 * kMiB, 2);
  EXPECT(calls < 1000 && on_host(rig, spilled) > 0);
  EXPECT_EQ(rig.activity().bytes_spilled, on_host(rig, spilled));
  rig.finish();
}

TEST(demoting_and_promoting_survive_each_driver_call_failing) {
  for (const Bytes reserved : {Bytes{0}, 32 * kMiB}) {
    fail_each_call(kGiB, kOffloading, [&](Rig& rig, const auto& with_failure) {
      rig.pool.reserve(reserved);
      const std::vector<Range> blocks{rig.stamp(20 * kMiB, 1), rig.stamp(kKiB, 2)};
      with_failure([&] {
        rig.pool.demotion().demote(starts_of(blocks), kUnlimited, {});
        rig.pool.promote_all();
      });
      EXPECT(rig.holds(blocks[0], 1) && rig.holds(blocks[1], 2));
      EXPECT(rig.pool.promote_all() == 0 && rig.holds(blocks[0], 1));
      rig.pool.unreserve(reserved);
    });
  }
}

TEST(a_block_that_was_sent_is_not_reused_before_its_copy_is_done) {
  Rig rig(64 * kMiB, kOffloading);
  const Range saved = rig.stamp(48 * kMiB, 1);
  auto copy = rig.pool.copier().send(saved.start, saved.size, kMain);
  rig.free(saved);
  rig.free(rig.stamp(64 * kMiB, 2));
  const Range back = rig.allocate(48 * kMiB);
  rig.device->stream_wait(kMain, rig.pool.copier().fetch(*copy, back.start, kMain)->handle());
  copy.reset();
  // The same host pages serve the next parcel, which must wait for that fetch.
  const std::uint64_t created = rig.activity().pages_created;
  const Range other = rig.pool.allocate({16 * kMiB, {kMain}}).block;
  EXPECT(rig.pool.copier().send(other.start, other.size, kSide));
  EXPECT(rig.activity().pages_created == created && rig.activity().host_waits == 0);
  EXPECT(rig.holds(back, 1));
  rig.pool.configure([](Settings& settings) { settings.offload.reset(); });
  rig.finish();
}

TEST(a_block_whose_parcel_was_awaited_is_free_at_once) {
  Rig rig(64 * kMiB, kOffloading);
  AsyncCopier& copier = rig.pool.copier();
  const Range saved = rig.stamp(8 * kMiB, 1);
  auto copy = copier.send(saved.start, saved.size, kMain);
  copier.await_sent(*copy, saved.start, kMain);
  rig.free(saved);
  EXPECT_EQ(rig.pool.stats().pending_bytes.current, 0);
  const Range back = rig.stamp(8 * kMiB, 2);
  copier.fetch(*copy, back.start, kMain)->host_wait();
  EXPECT(back.start == saved.start && rig.holds(back, 1));
  copy.reset();
  rig.pool.configure([](Settings& settings) { settings.offload.reset(); });
  rig.finish();
}

TEST(sending_keeps_to_the_limit_and_survives_each_driver_call_failing) {
  fail_each_call(kGiB, {.offload = Quantity{8 * kMiB}}, [](Rig& rig, const auto& with_failure) {
    const Range saved = rig.stamp(6 * kMiB, 1);
    const Range back = rig.allocate(6 * kMiB);
    AsyncCopier& copier = rig.pool.copier();
    const bool passed = with_failure([&] {
      const auto copy = copier.send(saved.start, saved.size, kMain);
      EXPECT(copy && !copier.send(saved.start, saved.size, kMain));
      copier.fetch(*copy, back.start, kMain)->host_wait();
    });
    EXPECT(rig.holds(saved, 1) && (!passed || rig.holds(back, 1)));
    rig.pool.configure([](Settings& settings) { settings.offload.reset(); });
  });
}

TEST(the_overflow_counts_what_was_sent_and_forgets_what_was_freed_for_good) {
  Rig rig(128 * kMiB, kOffloading);
  Overflow& overflow = rig.pool.overflow();
  const Range ballast = rig.allocate(64 * kMiB);
  overflow.start_again();
  const auto step = [&] {
    overflow.note({.away = 40 * kMiB, .sendable = 10 * kMiB});
    rig.free(rig.allocate(80 * kMiB));
    overflow.note({});
  };
  step();
  EXPECT_EQ(overflow.take_rise(), 120 * kMiB);
  const Overflow::Excess excess = overflow.close_step();
  EXPECT(excess.in_all == 57 * kMiB && excess.demoted == 7 * kMiB);
  step();
  rig.free(ballast);
  EXPECT_EQ(overflow.close_step().in_all, 0);
  rig.finish();
}

TEST(a_block_that_was_sent_twice_comes_free_whichever_driver_call_fails) {
  fail_each_call(64 * kMiB, kOffloading, [](Rig& rig, const auto& with_failure) {
    const Range saved = rig.stamp(8 * kMiB, 1);
    for (int time = 0; time < 2; ++time) EXPECT(rig.pool.copier().send(saved.start, kMiB, kMain));
    with_failure([&] {
      rig.free(saved);
      std::ignore = rig.pool.survey();
    });
    rig.pool.configure([](Settings& settings) { settings.offload.reset(); });
  });
}

TEST(a_block_that_is_freed_while_it_is_being_sent_is_not_sent) {
  Rig rig(64 * kMiB, kOffloading);
  const Range saved = rig.stamp(8 * kMiB, 1);
  rig.device->set_onlooker([&](std::string_view call) {
    if (call == "stream_wait") rig.pool.free(saved.start);
  });
  EXPECT(!rig.pool.copier().send(saved.start, saved.size, kMain));
}

}  // namespace
}  // namespace torch_pool::testing
