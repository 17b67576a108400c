#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <new>

#include "rig.h"

namespace {
thread_local std::size_t allocations = 0;
}

// For the whole program. They are not inlined, or the compiler would take `free` for a mismatch.
[[gnu::noinline]] void* operator new(std::size_t size, const std::nothrow_t& /*tag*/) noexcept {
  ++allocations;
  return std::malloc(std::max<std::size_t>(size, 1));
}
[[gnu::noinline]] void* operator new(std::size_t size) {
  if (void* memory = operator new(size, std::nothrow)) return memory;
  throw std::bad_alloc();
}
[[gnu::noinline]] void operator delete(void* memory) noexcept { std::free(memory); }
[[gnu::noinline]] void operator delete(void* memory, std::size_t /*size*/) noexcept {
  std::free(memory);
}

namespace torch_pool::testing {
namespace {

TEST(a_hit_and_its_free_never_call_malloc) {
  Rig rig(kGiB, {.fences = false});
  const auto step = [&] {
    std::array<Address, 64> blocks{};
    for (std::size_t at = 0; at < blocks.size(); ++at) {
      const Request request{1 + (at * at * 1500), {at % 2 == 0 ? kMain : kSide}};
      blocks.at(at) = rig.pool.allocate(request).block.start;
    }
    for (const Address block : blocks) rig.pool.free(block);
  };
  const std::size_t at_start = allocations;
  for (int round = 0; round < 10; ++round) step();
  const std::size_t warm = allocations;
  step();
  const std::size_t after = allocations;
  EXPECT(warm > at_start && after == warm);
}

TEST(a_transaction_commits_without_calling_malloc) {
  const auto device = std::make_shared<SimDriver>(device_of(kGiB));
  ActivityLog activity;
  StreamOrder order(device, activity);
  PageStore pages(*device, activity);
  SharedArena arena(device->traits(), order, pages.grants);
  Area& area = *arena.lock()->find_area({8 * kMiB});
  area.add_hole({device->reserve_addresses(kGiB).value_or(Address{}), kGiB});
  std::vector<Block*> donors;
  // The first plan creates its pages, and the second moves those and creates more.
  for (const Bytes size : {8 * kMiB, 16 * kMiB}) {
    Block* hole = area.holes().back();
    const PlanLimits limits{2 * kMiB, 2 * kMiB, kUnlimited, 0, kGiB};
    ArenaLock lock = arena.lock();
    const BackingPlan plan =
        plan_backing({hole, size}, size, limits, donors, lock->table()).value_or(BackingPlan{});
    Transaction transaction(lock, arena, pages, plan);
    lock.unlock();
    EXPECT(transaction.place({}) && plan.created == 8 * kMiB);
    lock.lock();
    const std::size_t before = allocations;
    transaction.commit(lock, nullptr);
    const std::size_t after = allocations;
    EXPECT_EQ(after, before);
    donors = {&area.fuse(*hole, plan.end, kMain, 0)};
    lock.unlock();
  }
}

template <typename Step>
bool aborts(const Step& step) {
  const pid_t child = fork();
  if (child == 0) {
    static_cast<void>(step());
    _exit(0);
  }
  int status = 0;
  return waitpid(child, &status, 0) == child && WIFSIGNALED(status) && WTERMSIG(status) == SIGABRT;
}

TEST(the_arena_cannot_be_reached_while_its_lock_is_given_up) {
  const auto device = std::make_shared<SimDriver>(device_of(kGiB));
  ActivityLog activity;
  StreamOrder order(device, activity);
  const Grants grants;
  SharedArena arena(device->traits(), order, grants);
  UnderLock<int> guarded(7);
  ArenaLock lock = arena.lock();
  EXPECT_EQ(guarded(lock), 7);
  lock.unlock();
  EXPECT(aborts([&] { return lock->is_paging(); }));
  EXPECT(aborts([&] { return guarded(lock); }));
}

TEST(an_arena_alone_hands_out_and_takes_back_blocks) {
  const auto device = std::make_shared<SimDriver>(device_of(kGiB));
  ActivityLog activity;
  StreamOrder order(device, activity);
  const Grants grants;
  Arena arena(device->traits(), order, grants);
  const Request request{1000};
  Area& area = *arena.find_area(request);
  Block& segment = arena.add_segment(area, {Address{kGiB}, 2 * kMiB}, {kMain});
  const Receipt receipt = arena.take(segment, block_size(request.size), request);
  EXPECT(receipt.live == 1024 && receipt.held == 2 * kMiB);
  arena.note_use(*arena.live_block_around(receipt.block.start + 5), {device.get(), kSide});
  Block& pending = arena.retire(*arena.extract(receipt.block.start), nullptr);
  EXPECT(!pending.is_free() && arena.ledger().live() == 0 && area.footprint.used == 1024);
  arena.finish_pending(pending);
  EXPECT_EQ(area.best_fit(1, kMain)->size, 2 * kMiB);
}

TEST(libraries_get_plain_memory_where_they_ask_for_it_but_regions_keep_pages) {
  Rig rig(kGiB);
  const auto is_plain = [&](PlainFor plain_for, Tag region) {
    const Bytes before = rig.pool.stats().segments.all.current;
    std::ignore = rig.pool.allocate({32 * kMiB, {}, Backing::paged, region, plain_for});
    return rig.pool.stats().segments.all.current > before;
  };
  const Tag region = make_tag("stays paged");
  EXPECT(is_plain(PlainFor::all_but_regions, nullptr) &&
         !is_plain(PlainFor::private_pools, nullptr));
  EXPECT(!is_plain(PlainFor::all_but_regions, region));
  rig.pool.private_pools().begin_route({0, 1}, [](Stream) { return true; }, kMain);
  EXPECT(is_plain(PlainFor::private_pools, nullptr) && !is_plain(PlainFor::nothing, nullptr));
  rig.pool.private_pools().begin_route({0, 2}, [](Stream) { return true; }, kMain, region);
  EXPECT(!is_plain(PlainFor::all_but_regions, region));
}

TEST(what_the_process_keeps_joins_neither_a_region_nor_its_graphs) {
  Rig rig(kGiB);
  const Tag region = make_tag("not for workspaces");
  const auto keep = [&](Stream stream, Tag tag) {
    return rig.pool.allocate({32 * kMiB, {stream}, Backing::paged, tag, PlainFor::nothing, true})
        .block;
  };
  const Range eager = keep(kMain, region);
  Capture capture(rig.pool, *rig.device, {1, 0}, {kSide}, region);
  EXPECT(rig.pool.routes_into_region());
  const Range captured = keep(kSide, nullptr);
  rig.allocate(8 * kMiB, kSide);
  EXPECT(capture.end() && !rig.pool.routes_into_region());
  EXPECT_EQ(rig.pool.pause(region, Contents::discard).released, 8 * kMiB);
  // A graph may go on using a workspace that PyTorch has let go of.
  rig.free(captured);
  rig.pool.trim({});
  for (const Range& block : {eager, captured}) rig.device->launch(kMain, block, 0);
}

}  // namespace

}  // namespace torch_pool::testing
