#include "rig.h"

namespace torch_pool::testing {
namespace {

constexpr PoolId kGraph{1, 0};
constexpr PoolId kUser{0, 1};

/// As `use_mem_pool` does.
template <typename Body>
void in_pool(Rig& rig, const PoolId& id, const Body& body) {
  rig.pool.private_pools().begin_route(id, [](Stream) { return true; }, kMain);
  body();
  rig.pool.end_route(id);
  rig.pool.private_pools().release(id);
}

Bytes held_by(Rig& rig, const PoolId& id) {
  return rig.pool.stats().held_by_private_pool[id].all.current;
}

TEST(graphs_in_one_pool_hold_what_the_largest_needs) {
  for (const auto& order : {std::vector<Bytes>{1, 2, 3, 4, 5}, {3, 5, 1, 4, 2}}) {
    Rig rig(16 * kGiB);
    for (const Bytes size : order) {
      Capture capture(rig, kGraph);
      rig.free(rig.allocate(size * kGiB, kSide));
      EXPECT(capture.end());
    }
    EXPECT_EQ(rig.held(), 5 * kGiB);
    EXPECT_EQ(rig.pool.private_pools().references(kGraph), 5);
  }
}

TEST(a_graphs_free_memory_stays_put_until_it_is_released) {
  Rig rig(kGiB);
  Capture capture(rig, kGraph);
  const Range scratch = rig.allocate(600 * kMiB, kSide);
  const Range output = rig.allocate(8 * kMiB, kSide);
  rig.free(scratch);
  EXPECT(capture.end());
  rig.pool.trim({});
  EXPECT_THROWS(OutOfMemory, rig.use(500 * kMiB, kSide), "600.00 MiB kept for CUDA graphs");
  rig.device->launch(kThird, scratch, 1000);

  // The last replay is still queued, and the output outlives its graph.
  rig.pool.private_pools().release(kGraph);
  rig.use(900 * kMiB, kSide);
  rig.device->launch(kSide, output, 1000);
  rig.finish();
  EXPECT(rig.pool.snapshot().segments.empty());
}

TEST(other_streams_allocate_and_move_pages_during_a_capture) {
  Rig rig(kGiB, {.slack = 0});
  rig.fragment(8, 32 * kMiB);
  const Range shared = rig.use(8 * kMiB);
  rig.also_use(shared, kThird);
  Capture capture(rig, kGraph);
  rig.allocate(64 * kMiB, kSide);
  rig.free(shared);
  rig.use(100 * kMiB);
  rig.use(100 * kMiB, kThird);
  rig.pool.trim({});
  EXPECT_EQ(rig.pool.survey().pending_bytes.current, shared.size);
  EXPECT_THROWS(OutOfMemory, rig.allocate(620 * kMiB, kSide), "during a graph capture");
  EXPECT(capture.end() && rig.activity().pages_moved > 0);
  rig.pool.private_pools().release(kGraph);
  rig.finish();
}

TEST(a_capture_takes_pages_that_were_idle_when_it_began) {
  Rig rig(kGiB);
  rig.free(rig.use(800 * kMiB));
  rig.device->synchronize();
  Capture capture(rig, kGraph);
  rig.allocate(800 * kMiB, kSide);
  EXPECT(capture.end());
  EXPECT_EQ(rig.held(), 800 * kMiB);
}

TEST(streams_of_one_capture_never_share_a_block) {
  Rig rig(kGiB);
  Capture capture(rig, kGraph, {kSide, kThird});
  const Range own = rig.allocate(8 * kMiB, kSide);
  rig.free(own);
  EXPECT(!rig.allocate(8 * kMiB, kThird).overlaps(own));
  EXPECT(rig.allocate(8 * kMiB, kSide).start == own.start);
  rig.pool.record_stream(own.start, *rig.device, kThird);
  rig.free(own);
  EXPECT(!rig.allocate(8 * kMiB, kSide).overlaps(own));
  EXPECT(capture.end());
  EXPECT_EQ(rig.pool.survey().pending_bytes.current, 0);
}

TEST(a_failed_capture_does_not_hold_up_the_pool) {
  Rig rig(kGiB);
  Capture capture(rig, kGraph);
  rig.free(rig.allocate(8 * kMiB, kSide));
  capture.abandon();
  rig.free(rig.use(600 * kMiB, kSide));
  rig.use(600 * kMiB);
  Capture again(rig, kGraph);
  EXPECT(again.end());
  rig.pool.end_route(kGraph);
  for (int extra = 0; extra < 3; ++extra) rig.pool.private_pools().release(kGraph);
  rig.finish();
}

TEST(a_capture_survives_its_route_being_reopened) {
  Rig rig(kGiB);
  rig.free(rig.use(64 * kMiB));
  Capture capture(rig, kGraph);
  rig.pool.end_route(kGraph);
  rig.use(64 * kMiB, kThird);
  rig.pool.private_pools().begin_route(
      kGraph, [](Stream stream) { return stream == kSide; }, kSide);
  rig.use(64 * kMiB, kThird);
  EXPECT(capture.end());
}

TEST(a_capture_by_another_library_survives_its_own_allocations) {
  Rig rig(kGiB);
  rig.free(rig.use(64 * kMiB));
  rig.device->begin_capture(kSide);
  rig.allocate(64 * kMiB, kSide);
  rig.pool.trim({kSide});
  EXPECT(rig.device->end_capture(kSide));
}

TEST(routes_nest_and_the_newest_wins) {
  Rig rig(kGiB);
  in_pool(rig, kUser, [&] {
    in_pool(rig, kGraph, [&] { rig.use(8 * kMiB); });
    rig.use(16 * kMiB);
  });
  EXPECT(held_by(rig, kGraph) == 8 * kMiB && held_by(rig, kUser) == 16 * kMiB);
  EXPECT_THROWS(Error, rig.pool.private_pools().retain(kMainPool), "main pool");
  EXPECT_THROWS(Error, rig.pool.private_pools().live_addresses({9, 9}), "(9, 9) does not exist");
  rig.finish();
}

TEST(a_route_without_a_capture_may_wait_at_the_limit) {
  Rig rig(kGiB);
  rig.free(rig.use(kGiB));
  in_pool(rig, kUser, [&] { rig.use(kGiB); });
  rig.finish();
}

TEST(a_released_pool_is_trimmed_inside_another_pools_scope) {
  Rig rig(kGiB);
  in_pool(rig, kGraph, [&] { rig.free(rig.use(64 * kMiB)); });
  in_pool(rig, kUser, [&] { rig.pool.trim({}); });
  EXPECT_EQ(rig.held(), 0);
}

TEST(graphs_that_come_and_go_leave_nothing_behind) {
  Rig rig(kGiB);
  for (unsigned long long graph = 1; graph <= 300; ++graph) {
    Capture capture(rig, {graph, 0});
    rig.free(rig.allocate(64 * kMiB, kSide));
    EXPECT(capture.end());
    rig.pool.private_pools().release({graph, 0});
  }
  EXPECT_EQ(rig.held(), 64 * kMiB);
  EXPECT_LE(rig.device->resources(), 64);
  rig.finish();
}

TEST(a_checkpoint_brings_back_the_same_addresses) {
  Rig rig(kGiB);
  rig.pool.private_pools().retain(kGraph);
  std::vector<Range> kept;
  in_pool(rig, kGraph, [&] {
    kept = rig.fragment(6, 3 * kMiB);
    kept.push_back(rig.use(100, kSide));
  });
  const std::vector<Address> before = rig.pool.private_pools().live_addresses(kGraph);
  const Checkpoint checkpoint = rig.pool.private_pools().checkpoint(kGraph, {});
  for (const Range& block : kept) rig.free(block);
  Range later;
  in_pool(rig, kGraph, [&] { later = rig.use(40 * kMiB); });
  rig.also_use(later, kThird);
  const Bytes held = rig.held();

  const Restored restored = rig.pool.private_pools().restore(checkpoint, {});
  EXPECT(restored.freed == std::vector{later.start});
  EXPECT(restored.allocated == before && rig.pool.private_pools().live_addresses(kGraph) == before);
  EXPECT_EQ(rig.held(), held);
  rig.pool.private_pools().release(kGraph);
  EXPECT_THROWS(Error, rig.pool.private_pools().restore(checkpoint, {}), "released");
  rig.finish();
}

TEST(a_users_allocator_supplies_segments_and_may_call_the_pool) {
  Rig rig(kGiB);
  std::vector<Address> given;
  auto source = std::make_shared<SegmentSource>();
  source->allocate = [&](Bytes size) {
    rig.pool.check_invariants();
    const std::optional<Address> segment = rig.device->allocate_segment(size);
    if (segment) given.push_back(*segment);
    return segment;
  };
  source->free = [&](Address segment) {
    rig.pool.check_invariants();
    rig.device->free_segment(segment);
    std::erase(given, segment);
  };
  const std::weak_ptr<SegmentSource> watched = source;
  rig.pool.private_pools().retain(kUser, std::move(source));
  Range block;
  in_pool(rig, kUser, [&] {
    block = rig.use(4 * kMiB);
    rig.free(rig.use(4 * kMiB));
    EXPECT_THROWS(OutOfMemory, rig.use(2 * kGiB), "out of memory");
  });
  EXPECT(given == std::vector{block.start});
  EXPECT(rig.pool.snapshot(kUser).segments.at(0).range.size == 20 * kMiB);
  rig.pool.private_pools().release(kUser);
  rig.pool.trim({}, kUser);
  EXPECT(!watched.expired());
  rig.free(block);
  rig.pool.trim({}, kUser);
  EXPECT(given.empty() && watched.expired());
  rig.finish();
}

TEST(a_pool_of_whole_segments_never_splits_them) {
  Rig rig(kGiB);
  rig.pool.private_pools().retain(kUser);
  rig.pool.private_pools().set_whole_segments(kUser);
  in_pool(rig, kUser, [&] {
    rig.use(4 * kMiB);
    rig.use(4 * kMiB);
  });
  const Snapshot snapshot = rig.pool.snapshot(kUser);
  EXPECT(snapshot.segments.size() == 2 && snapshot.segments[0].blocks.size() == 1);
  EXPECT(snapshot.segments[0].serial != snapshot.segments[1].serial);
}

TEST(a_pool_lends_its_free_blocks_only_if_asked_to) {
  Rig rig(kGiB);
  rig.pool.private_pools().retain(kUser);
  in_pool(rig, kUser, [&] { rig.free(rig.use(800 * kMiB)); });
  EXPECT_THROWS(OutOfMemory, rig.use(400 * kMiB), "out of memory");
  rig.pool.private_pools().set_serves_on_oom(kUser, true);
  rig.use(400 * kMiB);
  EXPECT_EQ(rig.pool.private_pools().live_addresses(kUser).size(), 1);
  rig.pool.private_pools().release(kUser);
  rig.finish();
}

TEST(a_failed_query_before_a_capture_begins_does_not_end_its_route) {
  Rig rig(kGiB);
  rig.pool.private_pools().begin_route({1, 0}, [](Stream) { return false; }, kSide);
  std::thread([&] {
    rig.device->set_saboteur([](std::string_view) { throw DriverError("injected"); });
    std::ignore = rig.pool.survey();
    rig.device->set_saboteur({});
    std::ignore = rig.pool.survey();
  }).join();
  rig.device->begin_capture(kSide);
  EXPECT(!rig.pool.synchronize() && rig.device->end_capture(kSide));
}

TEST(ranks_get_the_same_segments_and_offsets_from_a_users_allocator) {
  const auto choices = [](bool rising) {
    Rig rig(kGiB);
    std::vector<Address> given;
    auto source = std::make_shared<SegmentSource>();
    source->allocate = [&](Bytes /*size*/) {
      return given.emplace_back(Address{(rising ? 1 + given.size() : 100 - given.size()) * kGiB});
    };
    source->free = [](Address /*segment*/) {};
    rig.pool.private_pools().retain(kUser, source);
    std::vector<std::pair<std::ptrdiff_t, Bytes>> chosen;
    in_pool(rig, kUser, [&] {
      for (Bytes round = 0; round < 3; ++round) {
        std::vector<Range> blocks(6);
        for (Range& block : blocks) block = rig.allocate((8 - round) * kMiB);
        for (const Range& block : blocks) {
          const Address segment{round_down(raw(block.start), kGiB)};
          chosen.emplace_back(std::ranges::find(given, segment) - given.begin(),
                              block.start - segment);
          rig.free(block);
        }
      }
    });
    return chosen;
  };
  EXPECT(choices(true) == choices(false));
}

TEST(frees_inside_a_users_pool_are_not_put_off) {
  Rig rig(kGiB);
  in_pool(rig, kUser, [&] {
    for (int round = 0; round < 10; ++round) {
      const Range block = rig.use(64 * kMiB);
      rig.also_use(block, kSide);
      rig.free(block);
      rig.device->synchronize();
    }
  });
  EXPECT_EQ(rig.held(), 64 * kMiB);
  rig.finish();
}

TEST(five_thousand_graphs_with_a_pool_each_fit) {
  Rig rig({.capacity = 80 * kGiB});
  for (unsigned long long graph = 1; graph <= 5000; ++graph) {
    Capture capture(rig, {graph, 0});
    for (const Bytes size : {2 * kMiB, Bytes{512}}) rig.allocate(size, kSide);
    EXPECT(capture.end());
  }
  rig.use(60 * kGiB);
  EXPECT_EQ(rig.held(), (60 * kGiB) + (20'000 * kMiB));
}

TEST(a_users_allocator_may_allocate_in_a_region_that_is_being_resumed) {
  Rig rig(100 * kMiB);
  const Tag region = make_tag("resumed beside a user's allocator");
  const Range paused = rig.stamp(60 * kMiB, 7, region);
  rig.pool.pause(region, Contents::keep);
  std::string refusal;
  auto source = std::make_shared<SegmentSource>();
  source->allocate = [&](Bytes size) { return rig.device->allocate_segment(size); };
  source->free = [&](Address segment) {
    // It waits for another thread, as it would for the GIL.
    std::thread([&] {
      refusal = message_of<PauseError>([&] { return rig.stamp(kMiB, 1, region); });
    }).join();
    rig.device->free_segment(segment);
  };
  rig.pool.private_pools().retain(kUser, source);
  in_pool(rig, kUser, [&] { rig.free(rig.use(80 * kMiB)); });
  rig.pool.private_pools().release(kUser);
  rig.pool.resume(region);
  EXPECT(rig.holds(paused, 7) && refusal.find("is paused") != std::string::npos);
}

}  // namespace
}  // namespace torch_pool::testing
