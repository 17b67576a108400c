#include "rig.h"

namespace torch_pool::testing {
namespace {

std::vector<Action> actions_of(Rig& rig) {
  std::vector<Action> actions;
  for (const Record& record : rig.pool.snapshot().history) actions.push_back(record.action);
  return actions;
}

TEST(history_tells_the_life_of_a_block) {
  using enum Action;
  Rig rig(kGiB);
  rig.pool.observation().configure_history({true, 100, StackDetail::allocations}, false);
  const Origin origin{std::make_shared<int>(), "graph 0", "label"};
  const Range block = rig.pool.allocate({5000000, {kMain, &origin}}).block;
  EXPECT(rig.pool.observation().stack_at(block.start + 1000) == origin.stack);
  rig.also_use(block, kSide);
  rig.free(block);
  rig.pool.trim({kMain, &origin});
  EXPECT_THROWS(OutOfMemory, rig.use(2 * kGiB), "out of memory");

  const std::vector<Record> records = rig.pool.snapshot().history;
  EXPECT(actions_of(rig) == std::vector({map, allocate, free_requested, free_completed, unmap,
                                         out_of_memory, snapshot}));
  EXPECT(records[1].range.size == 5000000 && records[1].origin.metadata == "label");
  EXPECT(records[3].origin.stack == origin.stack && records[4].origin.stack == nullptr);
  EXPECT_EQ(raw(records[5].range.start), kGiB);
}

TEST(history_honours_its_size_and_skips_while_trackers_hear_all) {
  Rig rig(kGiB);
  int heard = 0;
  rig.pool.observation().attach_tracker([&](const Record&) { ++heard; });
  HistoryOptions options{true, 2};
  options.skipped.set(static_cast<std::size_t>(Action::free_requested));
  rig.pool.observation().configure_history(options, false);
  rig.free(rig.use(kMiB));
  EXPECT_EQ(heard, 4);
  EXPECT(actions_of(rig) == std::vector({Action::allocate, Action::free_completed}));
  rig.pool.observation().configure_history(options, true);
  EXPECT(actions_of(rig).empty());
}

TEST(a_snapshot_agrees_with_the_statistics_and_the_history) {
  Rig rig(kGiB, {.slack = 0});
  rig.pool.observation().configure_history({true, 1000}, false);
  rig.fragment(9, 13 * kMiB);
  rig.use(70 * kMiB);
  rig.use(100, kSide);
  rig.use(3 * kMiB, kMain, Backing::plain);
  const Snapshot snapshot = rig.pool.snapshot();
  Bytes held = 0;
  Bytes live = 0;
  for (const SegmentView& segment : snapshot.segments) {
    Address cursor = segment.range.start;
    for (const BlockView& block : segment.blocks) {
      EXPECT(std::exchange(cursor, block.range.end()) == block.range.start);
      live += block.state == BlockState::live ? block.range.size : 0;
    }
    EXPECT(cursor == segment.range.end());
    held += segment.range.size;
  }
  Bytes logged = 0;
  for (const Record& record : snapshot.history) {
    const Action action = record.action;
    if (action == Action::map || action == Action::segment_allocate) logged += record.range.size;
    if (action == Action::unmap) logged -= record.range.size;
  }
  const Stats stats = rig.pool.stats();
  EXPECT(held == rig.held() && logged == held && live == stats.live_bytes.all.current);
  EXPECT(stats.activity.pages_moved > 0 && stats.split_bytes.all.current == 17 * kMiB);
}

TEST(observers_that_throw_leave_the_pool_whole_and_get_one_warning) {
  Rig rig(kGiB, {.slack = 0});
  int heard = 0;
  rig.pool.observation().attach_tracker([](const Record&) { throw std::runtime_error("no comm"); });
  rig.pool.observation().attach_tracker([&](const Record&) { ++heard; });
  rig.pool.observation().watch([](Bytes used) -> Band {
    if (used > 0) throw std::runtime_error("watcher");
    return {0, 1};
  });
  rig.fragment(6, 16 * kMiB);
  const Range shared = rig.use(40 * kMiB, kMain, Backing::plain);
  rig.also_use(shared, kSide);
  rig.free(shared);
  rig.use(40 * kMiB);
  rig.finish();
  EXPECT(heard > 20 && rig.warnings.size() == 1 && rig.warnings[0].ends_with("no comm"));
}

TEST(a_free_survives_a_failing_driver_and_the_statistics_count_that) {
  Rig rig(kGiB);
  const Range block = rig.use(kMiB);
  rig.also_use(block, kSide);
  rig.device->set_saboteur([](std::string_view) { throw DriverError("injected"); });
  rig.free(block);
  rig.device->set_saboteur({});
  EXPECT_EQ(rig.pool.stats().ignored_driver_errors, 1);
  rig.finish();
}

}  // namespace
}  // namespace torch_pool::testing
