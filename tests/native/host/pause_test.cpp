#include "rig.h"

namespace torch_pool::testing {
namespace {

TEST(pausing_everything_empties_the_device_and_copies_only_pages_with_live_bytes) {
  Rig rig(kGiB);
  const Range first = rig.stamp(100 * kMiB, 1);
  const Range idle = rig.use(500 * kMiB, kSide);
  const Range small = rig.stamp(1000, 2);
  const Range tagged = rig.stamp(9 * kMiB, 3, make_tag("weights"));
  rig.free(idle);
  rig.pool.pause(nullptr, Contents::keep);
  rig.pool.check_invariants();
  EXPECT(rig.device->used() == 0 && rig.held() == 0 && rig.device->used_on_host() == 112 * kMiB);
  EXPECT_THROWS(PauseError, rig.use(512), "cannot allocate while the pool is paused");
  EXPECT_THROWS(PauseError, rig.pool.reserve(kMiB), "paused");
  EXPECT_THROWS(PauseError, rig.pool.exports().share(first.start), "paused");
  EXPECT_THROWS(PauseError, rig.pool.pause(nullptr, Contents::keep), "paused already");
  rig.pool.trim({});
  EXPECT(rig.pool.resume(make_tag("weights")) == 10 * kMiB && rig.holds(tagged, 3));
  EXPECT_EQ(rig.pool.resume(nullptr), 102 * kMiB);
  EXPECT(rig.holds(first, 1) && rig.holds(small, 2));
  EXPECT_THROWS(PauseError, rig.pool.resume(nullptr), "is not paused");
  rig.pool.pause(nullptr, Contents::keep);
  EXPECT_EQ(rig.device->used_on_host(), 112 * kMiB);
  rig.pool.resume(nullptr);
  rig.finish();
}

TEST(a_paused_block_can_be_read_and_written_and_a_failed_resume_leaves_it_so) {
  Rig rig(64 * kMiB);
  const Tag tag = make_tag("touched");
  const Range block = rig.stamp(40 * kMiB, 1, tag);
  rig.pool.pause(tag, Contents::keep);
  EXPECT(rig.device->used() == 0 && rig.holds(block, 1));
  rig.device->set_saboteur([](std::string_view call) {
    if (call == "copy") throw DriverError("injected");
  });
  EXPECT_THROWS(DriverError, rig.pool.resume(tag), "injected");
  rig.device->set_saboteur({});
  rig.device->fill(kSide, block, 2);
  rig.pool.resume(tag);
  EXPECT(rig.holds(block, 2));
  rig.finish();
}

TEST(a_device_without_host_pages_pauses_into_pinned_memory) {
  Rig rig(kGiB);
  rig.device->set_saboteur([](std::string_view call) {
    if (call == "create_host_page") throw DriverError("no", DriverError::Cause::unsupported);
  });
  const Range block = rig.stamp(100 * kMiB, 1);
  for (int round = 0; round < 2; ++round) {
    rig.pool.pause(nullptr, Contents::keep);
    EXPECT(rig.device->used() == 0 && rig.device->used_on_host() == 128 * kMiB);
    rig.pool.resume(nullptr);
    EXPECT(rig.holds(block, 1));
  }
  rig.finish();
}

TEST(a_region_pauses_alone_and_the_rest_may_use_its_memory) {
  Rig rig(64 * kMiB);
  const Tag cache = make_tag("cache");
  const Range weights = rig.stamp(16 * kMiB, 1);
  rig.free(rig.use(48 * kMiB));
  const Range kept = rig.stamp(24 * kMiB, 2, cache);
  const Range dropped = rig.stamp(24 * kMiB, 2, cache);
  EXPECT_EQ(rig.pool.pause(cache, Contents::discard).released, 48 * kMiB);
  EXPECT(rig.device->used_on_host() == 0 && rig.holds(weights, 1));
  EXPECT_THROWS(PauseError, rig.stamp(512, 0, cache), "region 'cache' is paused");
  rig.use(16 * kMiB);
  rig.free(rig.use(32 * kMiB));
  EXPECT_THROWS(OutOfMemory, rig.pool.resume(cache), "Tried to resume 48.00 MiB");
  rig.free(dropped);
  EXPECT_EQ(rig.pool.resume(cache), 24 * kMiB);
  rig.device->launch(kMain, kept, 0);
  rig.finish();
}

TEST(a_graphs_pool_comes_back_whole_with_what_its_free_blocks_held) {
  Rig rig(kGiB);
  const Tag graphs = make_tag("graphs");
  Capture capture(rig.pool, *rig.device, {1, 0}, {kSide}, graphs);
  const Range scratch = rig.allocate(20 * kMiB, kSide);
  rig.free(scratch);
  EXPECT_THROWS(PauseError, rig.pool.pause(graphs, Contents::keep), "graph capture");
  EXPECT(capture.end());
  rig.device->fill(kMain, scratch, 6);
  EXPECT(rig.pool.pause(graphs, Contents::keep).released == 20 * kMiB && rig.held() == 0);
  rig.pool.resume(graphs);
  EXPECT(rig.holds(scratch, 6));
  rig.pool.pause(graphs, Contents::keep);
  rig.pool.private_pools().release({1, 0});
  EXPECT_EQ(rig.pool.resume(graphs), 0);
  rig.finish();
}

TEST(a_reservation_leaves_with_the_paused_pages_and_returns_with_them) {
  Rig rig(64 * kMiB);
  rig.pool.reserve(48 * kMiB);
  const Range block = rig.stamp(8 * kMiB, 4);
  rig.pool.pause(nullptr, Contents::keep);
  EXPECT(rig.device->set_neighbour(64 * kMiB) && rig.device->set_neighbour(18 * kMiB));
  EXPECT_THROWS(OutOfMemory, rig.pool.resume(nullptr), "still paused");
  EXPECT_EQ(rig.device->used(), 0);
  rig.device->set_neighbour(16 * kMiB);
  rig.pool.resume(nullptr);
  rig.pool.trim({});
  EXPECT(rig.held() == 48 * kMiB && rig.holds(block, 4));
  rig.pool.pause(nullptr, Contents::keep);
  rig.pool.unreserve(48 * kMiB);
  EXPECT_EQ(rig.pool.resume(nullptr), 8 * kMiB);
  rig.finish();
}

TEST(a_neighbour_that_strikes_during_a_resume_changes_nothing) {
  Rig rig(kGiB);
  const Range block = rig.stamp(200 * kMiB, 9);
  rig.pool.pause(nullptr, Contents::keep);
  int grants = 0;
  rig.device->set_saboteur([&](std::string_view call) {
    if (call == "grant_access" && ++grants % 3 == 0) {
      throw DriverError("full", DriverError::Cause::out_of_memory);
    }
  });
  EXPECT_THROWS(OutOfMemory, rig.pool.resume(nullptr), "still paused");
  EXPECT_EQ(rig.device->used(), 0);
  rig.device->set_saboteur({});
  rig.pool.resume(nullptr);
  EXPECT(rig.holds(block, 9));
  rig.finish();
}

TEST(what_cannot_be_paused_gets_a_clear_answer) {
  Rig rig(kGiB);
  EXPECT_THROWS(PauseError, find_tag("never made"), "there is no region 'never made'");
  const Range shared = rig.stamp(300 * kMiB, 1);
  rig.device->set_host_capacity(400 * kMiB);
  EXPECT_THROWS(Exhausted, rig.pool.pause(nullptr, Contents::keep), "host is out of memory");
  EXPECT(rig.pool.exports().share(shared.start) && rig.device->used_on_host() == 0);
  EXPECT_THROWS(PauseError, rig.pool.pause(nullptr, Contents::discard), "another process");
  EXPECT(rig.holds(shared, 1));
  rig.free(shared);
  rig.use(20 * kMiB, kMain, Backing::plain);
  rig.free(rig.use(30 * kMiB, kMain, Backing::plain));
  EXPECT(rig.pool.pause(nullptr, Contents::keep).unmovable == 20 * kMiB && rig.held() == 20 * kMiB);
  rig.pool.resume(nullptr);
  rig.finish();
  Rig plain(kGiB, {.virtual_memory = false});
  EXPECT_THROWS(PauseError, plain.pool.pause(nullptr, Contents::keep), "virtual memory");
}

TEST(spilled_tensors_keep_their_host_pages_through_a_pause) {
  Rig rig(32 * kMiB, {.spill = Quantity{kGiB}});
  const Range block = rig.stamp(48 * kMiB, 2);
  EXPECT_EQ(rig.pool.pause(nullptr, Contents::keep).released, 32 * kMiB);
  EXPECT_THROWS(PauseError, rig.pool.unspill(), "paused");
  rig.pool.check_invariants();
  rig.pool.resume(nullptr);
  EXPECT(rig.holds(block, 2));
  rig.finish();
}

TEST(pausing_and_resuming_survive_each_driver_call_failing) {
  for (const bool in_resume : {false, true}) {
    fail_each_call(kGiB, {}, [&](Rig& rig, const auto& with_failure) {
      const Range large = rig.stamp(66 * kMiB, 1);
      const Range tagged = rig.stamp(3 * kMiB, 2, make_tag("cache"));
      rig.free(rig.use(20 * kMiB, kMain, Backing::plain));
      const auto pause = [&] { rig.pool.pause(nullptr, Contents::keep); };
      const auto resume = [&] { rig.pool.resume(nullptr); };
      if (in_resume) pause();
      if (in_resume ? !with_failure(resume) : with_failure(pause)) resume();
      EXPECT(rig.holds(large, 1) && rig.holds(tagged, 2));
    });
  }
}

TEST(a_resume_takes_idle_and_reserved_pages) {
  Rig rig(64 * kMiB);
  const Tag tag = make_tag("into reserved pages");
  const Range block = rig.stamp(32 * kMiB, 3, tag);
  rig.pool.pause(tag, Contents::keep);
  rig.pool.reserve(32 * kMiB);
  EXPECT(rig.device->set_neighbour(32 * kMiB));
  const std::uint64_t created = rig.activity().pages_created;
  rig.pool.resume(tag);
  EXPECT(rig.holds(block, 3) && rig.activity().pages_created == created);
  rig.pool.unreserve(32 * kMiB);
  rig.finish();
}

TEST(nothing_new_takes_memory_while_everything_is_paused) {
  Rig rig(kGiB);
  rig.pool.pause(nullptr, Contents::discard);
  const Tag tag = make_tag("made while paused");
  EXPECT_THROWS(PauseError, rig.stamp(kMiB, 1, tag), "paused");
  Capture capture(rig, {1, 0});
  EXPECT_THROWS(PauseError, rig.allocate(kMiB, kSide), "paused");
  EXPECT(capture.end() && rig.device->used() == 0);
  rig.pool.private_pools().release({1, 0});
  rig.pool.resume(nullptr);
  EXPECT(rig.holds(rig.stamp(kMiB, 1, tag), 1));
  rig.finish();
}

TEST(a_large_pause_takes_large_host_pages_which_make_way_when_they_are_of_no_more_use) {
  Rig rig(4 * kGiB);
  const Tag whole = make_tag("whole");
  const Tag pieces = make_tag("pieces");
  std::ignore = rig.pool.allocate({2 * kGiB, {}, Backing::paged, whole});
  const Range piece = rig.stamp(40 * kMiB, 1, pieces);
  const std::uint64_t created = rig.activity().pages_created;
  rig.pool.pause(whole, Contents::keep);
  EXPECT_EQ(rig.activity().pages_created - created, 16);
  rig.pool.resume(whole);
  bool is_full = true;
  rig.device->set_saboteur([&](std::string_view call) {
    is_full = is_full && call != "release_page";
    if (is_full && call == "create_host_page")
      throw DriverError("full", DriverError::Cause::out_of_memory);
  });
  rig.pool.pause(pieces, Contents::keep);
  EXPECT(rig.device->used_on_host() == 40 * kMiB && rig.holds(piece, 1));
  rig.pool.resume(pieces);
  rig.finish();
}

TEST(a_region_that_is_resumed_again_and_again_gets_large_pages) {
  Rig rig(4 * kGiB);
  const Tag tag = make_tag("lent again and again");
  const Range small = rig.stamp(3 * kMiB, 1, tag);
  const Range large = rig.stamp(256 * kMiB, 2, tag);
  std::uint64_t created = 0;
  for (int round = 0; round < 2; ++round) {
    rig.pool.pause(tag, Contents::keep);
    created = rig.activity().pages_created;
    rig.pool.resume(tag);
    rig.pool.check_invariants();
  }
  EXPECT_LE(rig.activity().pages_created - created, 10);
  EXPECT(rig.holds(small, 1) && rig.holds(large, 2));
  rig.finish();
}

}  // namespace
}  // namespace torch_pool::testing
