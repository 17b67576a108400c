// Stream order. The simulated device throws at any race, so each `use` here is an assertion too.

#include "rig.h"

namespace torch_pool::testing {
namespace {

TEST(memory_of_a_finished_stream_serves_another) {
  Rig rig(16 * kGiB);
  rig.free(rig.use(6 * kGiB, kSide));
  rig.device->advance(kSide, 1);
  rig.use(6 * kGiB);
  EXPECT_EQ(rig.held(), 6 * kGiB);
  rig.finish();
}

TEST(memory_of_a_busy_stream_is_left_alone_while_there_is_room) {
  Rig rig(kGiB);
  rig.free(rig.use(256 * kMiB, kSide));
  rig.use(256 * kMiB);
  EXPECT_EQ(rig.held(), 512 * kMiB);
  EXPECT_EQ(rig.activity().stream_waits, 0);
  rig.finish();
}

TEST(a_prefetcher_that_skips_record_stream_is_safe) {
  Rig rig(kGiB);
  const Range batch = rig.allocate(64 * kMiB, kSide);
  rig.device->launch(kMain, batch, 1000);
  rig.free(batch);
  EXPECT(!rig.use(64 * kMiB, kThird).overlaps(batch));
  rig.finish();
}

TEST(at_the_limit_the_stream_waits_and_the_host_does_not) {
  Rig rig(kGiB);
  rig.free(rig.use(kGiB, kSide));
  rig.use(kGiB);
  EXPECT_EQ(rig.activity().stream_waits, 1);
  EXPECT_EQ(rig.activity().host_waits, 0);
  rig.finish();
}

TEST(record_stream_holds_a_block_until_that_stream_is_done) {
  Rig rig(kGiB);
  const Range block = rig.use(64 * kMiB);
  rig.also_use(block, kSide);
  rig.free(block);
  EXPECT_EQ(rig.pool.survey().pending_bytes.current, block.size);
  EXPECT(!rig.use(64 * kMiB).overlaps(block));
  rig.device->advance(kSide, 1);
  EXPECT(rig.use(64 * kMiB).start == block.start);
  EXPECT_EQ(rig.pool.stats().pending_bytes.current, 0);
  rig.finish();
}

void run_ahead_of_a_busy_stream(Rig& rig) {
  for (int round = 0; round < 40; ++round) {
    const Range block = rig.use(512 * kMiB, kSide);
    rig.also_use(block, kMain);
    rig.free(block);
  }
  EXPECT_EQ(rig.activity().host_waits, 0);
}

TEST(a_host_that_runs_ahead_reuses_the_oldest_pending_block) {
  Rig capped(4 * kGiB);
  run_ahead_of_a_busy_stream(capped);
  EXPECT_EQ(capped.activity().stream_waits, 32);
  capped.finish();

  Rig roomy(32 * kGiB);
  run_ahead_of_a_busy_stream(roomy);
  EXPECT_EQ(roomy.activity().stream_waits, 0);
  roomy.finish();
}

TEST(max_pending_asks_for_those_waits_earlier) {
  Rig rig(32 * kGiB, {.max_pending = Quantity{kGiB}});
  run_ahead_of_a_busy_stream(rig);
  EXPECT_EQ(rig.held(), kGiB + 512 * kMiB);
  rig.finish();
}

TEST(an_old_address_is_not_mapped_again_until_its_work_is_done) {
  Rig rig(kGiB, {.slack = 0});
  const Range old_home = rig.use(64 * kMiB);
  rig.use(8 * kMiB);
  rig.free(old_home);
  rig.use(128 * kMiB);
  EXPECT_EQ(rig.activity().pages_moved, 8);
  EXPECT(!rig.use(16 * kMiB).overlaps(old_home));
  EXPECT_EQ(rig.activity().pages_unmapped, 0);
  rig.device->synchronize();
  EXPECT(rig.use(16 * kMiB).overlaps(old_home));
  rig.finish();
}

TEST(peers_reach_every_mapping_and_their_work_is_fenced) {
  const auto machine = std::make_shared<SimMachine>();
  DeviceTraits second = device_of(kGiB);
  second.ordinal = 1;
  Rig owner(device_of(kGiB), {.slack = 0}, machine);
  Rig peer(second, {}, machine);
  const Range before = owner.allocate(64 * kMiB);
  owner.allocate(8 * kMiB);
  EXPECT_THROWS(std::logic_error, owner.device->launch(kMain, before, 0, {}, 1), "no access");
  owner.pool.grant_to(peer.pool);
  owner.pool.grant_to(peer.pool);
  owner.device->launch(kMain, before, 1000, {}, 1);
  owner.free(before);
  // Only the peer is busy, and the block must still not go to another stream.
  EXPECT(!owner.use(64 * kMiB, kSide).overlaps(before));
  peer.device->synchronize();
  const Range moved = owner.allocate(128 * kMiB);
  EXPECT(owner.activity().pages_moved > 0);
  owner.device->launch(kMain, moved, 1001, {}, 1);

  Capture capture(peer, {1, 0});
  owner.free(moved);
  owner.use(100 * kMiB, kThird);
  owner.pool.trim({});
  EXPECT(capture.end());
  owner.finish();
}

TEST(record_stream_takes_a_stream_of_another_device) {
  const auto machine = std::make_shared<SimMachine>();
  SimDriver other({.ordinal = 1, .capacity = kGiB}, machine);
  Rig rig(device_of(kGiB), {}, machine);
  other.set_lagging(true);
  const Range elsewhere{other.allocate_segment(2 * kMiB).value_or(Address{}), 2 * kMiB};
  other.launch(kMain, elsewhere, 0);
  const Range block = rig.allocate(kMiB);
  rig.pool.record_stream(block.start, other, kMain);
  rig.free(block);
  EXPECT_EQ(rig.pool.survey().pending_bytes.current, kMiB);
  rig.finish();
}

}  // namespace
}  // namespace torch_pool::testing
