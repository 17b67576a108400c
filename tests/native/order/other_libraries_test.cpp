// Streams, captures and kernels that PyTorch knows nothing about.

#include <random>

#include "rig.h"

namespace torch_pool::testing {
namespace {

/// Fences, moves, waits of both kinds, and a trim.
void work_on_two_streams(Rig& rig) {
  rig.free(rig.use(300 * kMiB, kThird));
  rig.free(rig.use(400 * kMiB, kSide));
  const Range shared = rig.use(900 * kMiB, kThird);
  rig.also_use(shared, kSide);
  rig.free(shared);
  rig.free(rig.use(900 * kMiB, kSide, Backing::plain));
  rig.pool.trim({kSide});
  EXPECT_EQ(rig.held(), 0);
}

TEST(a_capture_by_another_library_survives_all_that_other_streams_do) {
  for (const bool non_blocking : {true, false}) {
    for (const bool external : {true, false}) {
      Rig rig(kGiB);
      const StreamOptions options{.non_blocking = non_blocking};
      const Stream stream = external ? rig.device->create_external_stream(options)
                                     : rig.device->create_stream(options);
      rig.device->begin_capture(stream);
      work_on_two_streams(rig);
      EXPECT(rig.device->end_capture(stream));
      rig.finish();
    }
  }
}

TEST(a_capture_that_begins_while_a_fence_is_recorded_survives) {
  Rig rig(kGiB);
  rig.free(rig.use(64 * kMiB, kSide));
  rig.device->set_onlooker([&](std::string_view call) {
    if (call == "record_event") rig.device->begin_capture(kSide);
  });
  rig.use(64 * kMiB);
  rig.device->set_onlooker({});
  EXPECT(rig.device->end_capture(kSide) && rig.held() == 128 * kMiB);
  rig.finish();
}

TEST(a_destroyed_stream_is_never_touched) {
  Rig rig(kGiB, {.headroom = Quantity{256 * kMiB}, .spill = Quantity{kGiB}});
  const Range filler = rig.use(800 * kMiB);
  for (const Bytes size : {16 * kMiB, 300 * kMiB}) {
    const Stream stream = rig.device->create_external_stream();
    const Range own = rig.use(size, stream);
    const Range lent = rig.use(8 * kMiB);
    rig.also_use(lent, stream);
    Capture failed(rig, {1, 0}, {stream});
    failed.abandon();
    rig.pool.end_route({1, 0}, stream);
    rig.pool.private_pools().release({1, 0});
    rig.device->destroy_stream(stream);
    rig.free(own);
    rig.free(lent);
    EXPECT(rig.pool.survey().pending_bytes.current > 0);
  }
  rig.free(filler);
  rig.use(kGiB);
  rig.finish();
}

TEST(a_block_that_an_external_stream_used_comes_back_when_that_stream_is_seen_again) {
  Rig rig(kGiB);
  const Stream stream = rig.device->create_external_stream();
  for (int round = 0; round < 20; ++round) {
    const Range block = rig.use(64 * kMiB);
    rig.also_use(block, stream);
    rig.free(block);
    rig.device->synchronize();
  }
  EXPECT(rig.held() == 128 * kMiB && rig.activity().host_waits == 0);
  rig.finish();
}

TEST(a_prefetcher_for_an_external_stream_is_safe) {
  Rig rig(kGiB);
  const Stream compute = rig.device->create_external_stream();
  const Range result = rig.use(kMiB, compute);
  const Range batch = rig.allocate(64 * kMiB, kSide);
  rig.device->launch(compute, batch, 1000);
  rig.free(batch);
  const Range other = rig.use(64 * kMiB, kThird);
  EXPECT(!other.overlaps(batch));

  // Once that stream has no memory left, the others share again.
  rig.free(result);
  rig.pool.trim({});
  rig.free(other);
  EXPECT(rig.use(64 * kMiB).start == other.start);
  rig.finish();
}

TEST(a_kernel_that_never_ends_holds_up_no_allocation) {
  Rig rig(512 * kMiB);
  rig.use(kMiB, kSide);
  std::mt19937_64 random(1);
  for (int step = 0; step < 10'000; ++step) {
    std::vector<Range> blocks(6);
    for (Range& block : blocks) block = rig.allocate((1 + (random() % 8)) * 2 * kMiB);
    for (std::size_t at = 0; at < blocks.size(); at += 2) rig.free(blocks[at]);
    rig.free(rig.allocate((20 + (random() % 40)) * kMiB));
    for (std::size_t at = 1; at < blocks.size(); at += 2) rig.free(blocks[at]);
  }
  EXPECT(rig.activity().pages_moved > 0);
  EXPECT_EQ(rig.activity().host_waits + rig.activity().stream_waits, 0);
  EXPECT_LE(rig.device->resources(), 4000);
  rig.finish();
}

}  // namespace

}  // namespace torch_pool::testing
