// How much the pool holds, and what it does at the limit, on one stream.

#include "rig.h"

namespace torch_pool::testing {
namespace {

TEST(a_hit_makes_no_driver_call) {
  Rig rig(kGiB);
  const auto step = [&] {
    for (const Bytes size : {Bytes{100}, kMiB, 3 * kMiB, 64 * kMiB}) rig.free(rig.allocate(size));
  };
  step();
  int calls = 0;
  rig.device->set_saboteur([&](std::string_view) { ++calls; });
  step();
  rig.device->set_saboteur({});
  EXPECT_EQ(calls, 0);
  rig.finish();
}

TEST(sizes_round_to_512_and_small_requests_live_apart) {
  Rig rig(kGiB);
  rig.free(rig.use(64 * kMiB));
  EXPECT_EQ(rig.use(1).size, 512);
  EXPECT_EQ(rig.use(513).size, 1024);
  rig.pool.trim({});
  EXPECT_EQ(rig.held(), 2 * kMiB);
  EXPECT_EQ(rig.pool.stats().requested_bytes.of(SizeClass::small).current, 514);
  EXPECT_EQ(rig.pool.survey().stranded_bytes.current, 2 * kMiB - 1536);
  rig.finish();
}

TEST(an_unknown_or_freed_address_is_refused) {
  Rig rig(kGiB);
  const Range block = rig.use(kMiB);
  EXPECT(!rig.pool.free(block.start + 512) && !rig.pool.free(Address{}));
  rig.free(block);
  EXPECT(!rig.pool.free(block.start) && !rig.pool.record_stream(block.start, *rig.device, kSide));
  rig.finish();
}

TEST(idle_pages_move_instead_of_growing) {
  Rig rig(80 * kGiB);
  const Range ten = rig.use(10 * kGiB);
  rig.use(kGiB);
  rig.free(ten);
  rig.use(4 * kGiB);
  rig.use(11 * kGiB);
  EXPECT_LE(rig.held(), 16 * kGiB + kGiB / 10);
  rig.finish();
}

TEST(a_small_survivor_does_not_pin_a_large_block) {
  Rig rig(16 * kGiB);
  rig.free(rig.use(10 * kGiB));
  rig.use(16 * kMiB);
  rig.use(10 * kGiB);
  EXPECT_LE(rig.held(), 10 * kGiB + kGiB / 10);
  rig.finish();
}

TEST(scattered_pieces_serve_a_large_request_without_any_wait) {
  for (const auto& [count, size] : {std::pair{15, kGiB}, {1100, 14 * kMiB}}) {
    Rig rig(16 * kGiB);
    rig.fragment(count, size);
    rig.use(7 * kGiB);
    EXPECT_EQ(rig.activity().host_waits + rig.activity().stream_waits, 0);
    rig.finish();
  }
}

TEST(a_growing_temporary_never_stalls) {
  Rig rig(16 * kGiB);
  rig.use(10 * kGiB);
  for (Bytes step = 0; step < 40; ++step) {
    rig.free(rig.use(4 * kGiB + step * 8 * kMiB));
    rig.use(2 * kMiB);
  }
  EXPECT_EQ(rig.activity().host_waits, 0);
  EXPECT_LE(rig.held(), 14 * kGiB + kGiB / 2);
  rig.finish();
}

TEST(a_loop_that_keeps_moving_pages_grows_until_it_stops) {
  Rig rig(8 * kGiB, {.slack = 0.005});
  rig.device->set_lagging(false);
  rig.use(kGiB);
  // The same 12 MiB serves large requests and then small ones, so it would move twice a step.
  const auto step = [&] {
    rig.free(rig.use(12 * kMiB));
    std::vector<Range> small(12);
    for (Range& block : small) block = rig.use(kMiB);
    for (const Range& block : small) rig.free(block);
  };
  for (int round = 0; round < 400; ++round) step();
  const Activity before = rig.activity();
  EXPECT(before.pages_moved > 0);
  step();
  EXPECT_EQ(rig.activity().driver_calls(), before.driver_calls());
  EXPECT_LE(rig.held(), kGiB + 32 * kMiB);
  rig.finish();
}

TEST(a_loop_in_a_small_pool_stops_moving_pages_too) {
  Rig rig(8 * kGiB, {.page_size = 2 * kMiB});
  rig.device->set_lagging(false);
  std::uint64_t calls = 0;
  for (int round = 0; round < 200; ++round) {
    calls = rig.activity().driver_calls();
    rig.free(rig.use(60 * kMiB));
    std::vector<Range> small(40);
    for (Range& block : small) block = rig.use(kMiB);
    for (const Range& block : small) rig.free(block);
  }
  EXPECT(rig.activity().pages_moved > 0 && rig.activity().driver_calls() == calls);
  rig.finish();
}

TEST(page_size_fixes_the_size_of_pages) {
  for (const Bytes page : {2 * kMiB, 6 * kMiB, 32 * kMiB}) {
    Rig rig(kGiB, {.page_size = page});
    rig.use(100 * kMiB);
    EXPECT_EQ(rig.held(), round_up(100 * kMiB, page));
    EXPECT_EQ(rig.activity().pages_created, rig.held() / page);
    rig.finish();
  }
}

TEST(running_out_explains_itself_and_changes_nothing) {
  Rig rig(kGiB);
  rig.use(600 * kMiB);
  const Bytes held = rig.held();
  EXPECT_THROWS(OutOfMemory, rig.use(500 * kMiB),
                "CUDA out of memory. Tried to allocate 500.00 MiB. GPU 0 has a total capacity of"
                " 1024.00 MiB of which 424.00 MiB is free.");
  EXPECT_THROWS(OutOfMemory, rig.use(5 * kTiB), "allocate 5120.00 GiB");
  EXPECT_THROWS(OutOfMemory, rig.use(kUnlimited), "more than 1EB");
  EXPECT_EQ(rig.held(), held);
  EXPECT_EQ(rig.device->used(), held);
  EXPECT_EQ(rig.activity().host_waits, 0);
  rig.use(424 * kMiB);
  rig.finish();
}

TEST(a_limit_and_a_neighbour_both_cap_the_bytes_held) {
  Rig rig(kGiB);
  rig.free(rig.use(400 * kMiB));
  rig.set_limit(100 * kMiB);
  EXPECT_THROWS(OutOfMemory, rig.use(402 * kMiB), "100.00 MiB allowed");
  rig.use(100 * kMiB);
  EXPECT_EQ(rig.held(), 100 * kMiB);
  rig.set_limit(kGiB);
  rig.device->set_neighbour(900 * kMiB);
  EXPECT_THROWS(OutOfMemory, rig.use(26 * kMiB), "900.00 MiB is used outside the pool");
  EXPECT_EQ(rig.pool.largest_request(kMain), 24 * kMiB);
  rig.use(24 * kMiB);
  rig.finish();
}

TEST(pages_and_plain_segments_make_room_for_each_other) {
  Rig rig(kGiB);
  rig.free(rig.use(kGiB));
  rig.free(rig.use(kGiB, kMain, Backing::plain));
  EXPECT_EQ(rig.pool.stats().segments.all.current, 1);
  rig.use(kGiB);
  EXPECT_EQ(rig.activity().retries, 2);
  rig.finish();
}

TEST(trim_restarts_the_peak_that_slack_is_measured_from) {
  Rig rig(4 * kGiB);
  rig.free(rig.use(2 * kGiB));
  rig.pool.trim({});
  rig.fragment(8, 64 * kMiB);
  rig.use(256 * kMiB);
  EXPECT_LE(rig.held(), 520 * kMiB);
  rig.finish();
}

TEST(trim_does_not_wait_when_there_is_nothing_to_give_back) {
  Rig rig(kGiB);
  rig.use(5 * kMiB);
  rig.pool.trim({});
  EXPECT_EQ(rig.activity().host_waits, 0);
  rig.finish();
}

TEST(peaks_and_totals_reset_separately) {
  Rig rig(kGiB);
  rig.use(2 * kMiB);
  rig.free(rig.use(8 * kMiB));
  rig.pool.observation().reset_totals();
  rig.free(rig.use(4 * kMiB));
  const Tally live = rig.pool.stats().live_bytes.all;
  EXPECT(live.peak == 10 * kMiB && live.added() == 4 * kMiB && live.removed() == 4 * kMiB);
  rig.pool.observation().reset_peaks();
  EXPECT_EQ(rig.pool.stats().live_bytes.all.peak, 2 * kMiB);
}

TEST(allocating_at_an_address_needs_it_to_be_free) {
  Rig rig(kGiB);
  const Range block = rig.use(16 * kMiB);
  const Address inside = block.start + (4 * kMiB);
  EXPECT_THROWS(Error, rig.pool.allocate_at(inside, {2 * kMiB}), "cannot allocate");
  rig.free(block);
  EXPECT_THROWS(Error, rig.pool.allocate_at(inside, {2 * kMiB, {kSide}}), "current stream");
  EXPECT(rig.pool.allocate_at(inside, {2 * kMiB}).block.start == inside);
  rig.finish();
}

TEST(a_huge_request_gets_larger_pages_only_far_from_the_limit) {
  const auto pages_on = [](Bytes capacity) {
    Rig rig(capacity);
    rig.free(rig.allocate(2 * kGiB));
    return rig.pool.stats().activity.pages_created;
  };
  EXPECT_EQ(pages_on(24 * kGiB), 128);
  EXPECT_EQ(pages_on(12 * kGiB), 256);
}

TEST(destroying_a_pool_gives_everything_back) {
  std::shared_ptr<SimDriver> device;
  {
    Rig rig(kGiB);
    device = rig.device;
    rig.fragment(6, 16 * kMiB);
    rig.use(40 * kMiB);
    const Range plain = rig.use(kMiB, kMain, Backing::plain);
    rig.also_use(plain, kSide);
    rig.free(plain);
  }
  EXPECT_EQ(device->resources(), 0);
}

}  // namespace
}  // namespace torch_pool::testing
