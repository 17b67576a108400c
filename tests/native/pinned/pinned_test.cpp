#include <future>

#include "pinned/pinned_pool.h"
#include "rig.h"

namespace torch_pool::testing {
namespace {

struct Pinning {
  Pinning() { device->set_lagging(true); }

  [[nodiscard]] Use on(Stream stream) const { return {device.get(), stream}; }
  Bytes held() { return pool.stats().held_bytes.current; }

  std::shared_ptr<SimDriver> device = std::make_shared<SimDriver>(device_of(kGiB));
  Stream current = kMain;
  PinnedPool pool{{[this] { return device; }, [this] { return on(current); }}};
};

TEST(pinned_memory_is_as_large_as_what_was_asked_for) {
  Pinning rig;
  std::vector<Address> blocks(40);
  for (int round = 0; round < 2; ++round) {
    for (Address& block : blocks) block = rig.pool.allocate(130 * kMiB);
    EXPECT(rig.held() == 5200 * kMiB && rig.pool.stats().pinning.count == 40);
    for (const Address block : blocks) EXPECT(rig.pool.free(block));
  }
  EXPECT(!rig.pool.free(blocks[0]));
  rig.pool.trim();
  EXPECT(rig.held() == 0 && rig.device->resources() == 0);
}

TEST(batches_that_keep_growing_do_not_pin_the_sum_of_their_sizes) {
  Pinning rig;
  for (Bytes size = 10 * kMiB; size <= 400 * kMiB; size += kMiB) {
    rig.pool.free(rig.pool.allocate(size));
    EXPECT_LE(rig.held(), 2 * std::bit_ceil(size));
  }
  EXPECT_LE(rig.pool.stats().pinning.count, 25);
}

TEST(a_pinned_block_waits_for_the_copies_that_use_it) {
  Pinning rig;
  const Address target = rig.device->allocate_segment(2 * kMiB).value_or(Address{});
  const Address block = rig.pool.allocate(4 * kMiB);
  rig.device->copy(kSide, target, {block + 100, 8});
  EXPECT(rig.pool.record_use(block + 100, rig.on(kSide)));
  EXPECT(!rig.pool.record_use(target, rig.on(kSide)));
  rig.pool.free(block);
  EXPECT(rig.pool.allocate(4 * kMiB) != block);
  rig.pool.trim();
  EXPECT_EQ(rig.pool.stats().active_blocks.current, 2);
  rig.device->advance(kSide, 1);
  EXPECT(rig.pool.allocate(4 * kMiB) == block);
}

TEST(a_graph_keeps_the_pinned_blocks_that_it_copies) {
  Pinning rig;
  const Address before = rig.pool.allocate(4 * kMiB);
  rig.pool.free(rig.pool.allocate(2 * kMiB));
  rig.current = kSide;
  rig.pool.begin_capture({1, 0});
  rig.device->begin_capture(kSide);
  const Address during = rig.pool.allocate(40 * kMiB);
  EXPECT(rig.pool.record_use(before, rig.on(kSide)));
  rig.pool.free(during);
  rig.pool.trim();
  EXPECT(rig.device->end_capture(kSide));
  rig.pool.end_capture({1, 0});
  rig.pool.free(before);
  rig.pool.trim();
  EXPECT_EQ(rig.pool.stats().active_bytes.current, 44 * kMiB);
  rig.pool.release_graph({1, 0});
  rig.pool.trim();
  EXPECT_EQ(rig.held(), 0);
}

TEST(a_full_host_unpins_idle_segments_and_then_says_so) {
  Pinning rig;
  rig.device->set_host_capacity(100 * kMiB);
  const Address kept = rig.pool.allocate(50 * kMiB);
  rig.pool.free(rig.pool.allocate(20 * kMiB));
  rig.pool.free(rig.pool.allocate(49 * kMiB));
  EXPECT_THROWS(Exhausted, rig.pool.allocate(51 * kMiB), "The host is out of memory");
  EXPECT_THROWS(Exhausted, rig.pool.allocate(kUnlimited), "The host is out of memory");
  EXPECT(rig.pool.free(kept));
}

TEST(the_pinned_history_has_every_step_of_a_blocks_life) {
  Pinning rig;
  rig.pool.configure_history({true, 10}, true);
  const Address block = rig.pool.allocate(1000);
  EXPECT(rig.pool.blocks().size() == 2 && rig.pool.blocks()[0].requested == 1000);
  rig.pool.free(block);
  rig.pool.trim();
  std::vector<Action> actions;
  for (const Record& record : rig.pool.history()) actions.push_back(record.action);
  EXPECT(actions == std::vector({Action::segment_allocate, Action::allocate, Action::free_requested,
                                 Action::free_completed, Action::segment_free}));
}

TEST(threads_share_the_pinned_pool) {
  Pinning rig;
  std::array<std::future<void>, 4> threads;
  for (std::uint8_t number = 0; number < 4; ++number) {
    threads.at(number) = std::async(std::launch::async, [&rig, number] {
      for (Bytes round = 1; round < 2000; ++round) {
        const Address block = rig.pool.allocate((round * 7919) % (3 * kMiB));
        *to_pointer<std::uint8_t*>(block) = number;
        if (round % 3 == 0) rig.pool.record_use(block, rig.on(kSide));
        if (round % 100 == 0) rig.pool.trim();
        EXPECT_EQ(*to_pointer<std::uint8_t*>(block), number);
        EXPECT(rig.pool.free(block));
      }
    });
  }
  for (auto& thread : threads) thread.get();
  rig.pool.trim();
  EXPECT_EQ(rig.device->resources(), 0);
}

TEST(pinning_never_waits_for_the_device) {
  Pinning rig;
  int waits = 0;
  rig.device->set_onlooker([&](std::string_view call) {
    waits += call == "free_pinned" || call == "synchronize" || call == "host_wait" ? 1 : 0;
  });
  for (const Bytes size : {20, 30, 45, 70, 100, 3}) rig.pool.free(rig.pool.allocate(size * kMiB));
  rig.device->set_onlooker({});
  EXPECT_EQ(waits, 0);
}

TEST(a_small_pinned_block_keeps_no_large_segment) {
  Pinning rig;
  for (int round = 0; round < 20; ++round) {
    rig.pool.free(rig.pool.allocate(kGiB));
    std::ignore = rig.pool.allocate(2 * kMiB);
  }
  rig.pool.trim();
  EXPECT_EQ(rig.held(), 40 * kMiB);
}

TEST(large_pinned_blocks_start_on_a_page_of_the_system) {
  Pinning rig;
  rig.pool.free(rig.pool.allocate(8 * kMiB));
  for (const Bytes size : {Bytes{3'000'000}, (2 * kMiB) + 1, kMiB + 512}) {
    EXPECT_EQ(raw(rig.pool.allocate(size)) % (4 * kKiB), 0);
  }
}

TEST(a_pinned_block_outlives_the_stream_that_copied_it) {
  Pinning rig;
  const Stream stream = rig.device->create_external_stream();
  const Address block = rig.pool.allocate(4 * kMiB);
  EXPECT(rig.pool.record_use(block, rig.on(stream)));
  rig.device->destroy_stream(stream);
  rig.pool.free(block);
  rig.pool.trim();
  EXPECT_EQ(rig.held(), 0);
}

}  // namespace
}  // namespace torch_pool::testing
