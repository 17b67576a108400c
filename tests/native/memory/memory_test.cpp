// The classes that users hold, on streams that lag. tests/memory_cases.py covers the rest.

#include <future>

#include "guarded.h"
#include "memory/context.h"
#include "memory/device_ptr.h"
#include "memory/fixed_pool.h"

namespace torch_pool::testing {
namespace {

Bytes live_in(const Guarded& rig) { return rig.guard->pool().stats().live_bytes.all.current; }

TEST(a_queued_copy_keeps_both_ends_until_it_is_done_or_memory_runs_out) {
  const Guarded rig;
  std::weak_ptr<Buffer> host_end;
  {
    const std::shared_ptr<Buffer> host = allocate_pinned(rig.guard, 16, {}, kMain);
    host_end = host;
    const DevicePtr pointer(allocate_device(rig.guard, 600 * kMiB, kMain));
    pointer.copy_from_host({host->range(), host}, kSide, Completion::queue);
    EXPECT_EQ(pointer.shared_count(), 2);
  }
  EXPECT(!rig.guard->in_flight().collect() && !host_end.expired() && live_in(rig) > 0);
  EXPECT(allocate_device(rig.guard, 600 * kMiB, kMain));
  EXPECT(host_end.expired() && rig.device->used_on_host() == 0);
}

TEST(a_copy_on_another_stream_waits_for_the_memorys_last_user) {
  const Guarded rig;
  rig.device->fill(kMain, allocate_device(rig.guard, 512, kMain)->range(), 1);
  const DevicePtr pointer(allocate_device(rig.guard, 512, kMain));
  const std::uint8_t value = 2;
  pointer.copy_from_host({{from_pointer<Address>(&value), 1}, nullptr}, kSide, Completion::wait);
  EXPECT_EQ(byte_on(*rig.device, pointer.range().start), 2);
}

TEST(a_fixed_pool_merges_across_streams_and_orders_them) {
  const Guarded rig;
  auto pool = std::make_shared<FixedPool>(allocate_device(rig.guard, 4 * kMiB, kMain));
  {
    const auto first = pool->allocate(2 * kMiB, kMain);
    const auto second = pool->allocate(2 * kMiB, kSide);
    rig.device->launch(kMain, first->range(), 1);
    rig.device->launch(kSide, second->range(), 2);
    EXPECT_THROWS(Exhausted, pool->allocate(1, kMain), "largest free block is 0 bytes");
  }
  rig.device->launch(kThird, pool->allocate(4 * kMiB, kThird)->range(), 3);
  pool.reset();
  rig.device->launch(kMain, allocate_device(rig.guard, 4 * kMiB, kMain)->range(), 4);
  EXPECT_EQ(live_in(rig), 0);
}

TEST(a_host_piece_is_handed_out_only_when_its_last_copy_is_done) {
  const Guarded rig;
  const auto pool = std::make_shared<FixedPool>(allocate_pinned(rig.guard, 512, {}, kMain));
  const auto target = allocate_device(rig.guard, 512, kMain);
  for (const std::uint8_t value : {1, 2}) {
    const auto piece = pool->allocate(512, kMain);
    *to_pointer<std::uint8_t*>(piece->range().start) = value;
    if (value == 1) rig.device->copy(kMain, target->range().start, piece->range());
  }
  EXPECT_EQ(byte_on(*rig.device, target->range().start), 1);
}

TEST(pinned_memory_freed_during_a_capture_leaves_the_capture_alone) {
  const Guarded rig;
  auto host = allocate_pinned(rig.guard, kMiB, {}, kMain);
  const Context context(rig.guard, std::nullopt);
  Capture capture(rig.guard->pool(), *rig.device, {1, 0}, {kSide});
  host.reset();
  EXPECT_THROWS(Error, context.synchronize(), "graph capture");
  EXPECT(capture.end() && rig.device->used_on_host() == kMiB);
  context.synchronize();
  EXPECT_EQ(rig.device->used_on_host(), 0);
}

TEST(a_destroyed_stream_finishes_its_work_before_it_is_used_again) {
  const Guarded rig;
  Context context(rig.guard, std::nullopt);
  const auto stream = context.create_stream({});
  const Stream handle = stream->handle();
  auto buffer = allocate_device(rig.guard, kMiB, kMain);
  rig.device->launch(handle, buffer->range(), 1);
  buffer->note_use(handle);
  stream->destroy();
  buffer.reset();
  EXPECT(context.create_stream({})->handle() != handle);
  context.synchronize();
  EXPECT_EQ(rig.guard->pool().survey().pending_bytes.current, 0);
  EXPECT(context.create_stream({})->handle() == handle);
}

TEST(threads_share_a_fixed_pool_and_its_pointers) {
  const Guarded rig;
  const auto pool = std::make_shared<FixedPool>(allocate_device(rig.guard, 8 * kMiB, kMain));
  const DevicePtr common(pool->allocate(kKiB, kMain));
  std::array<std::future<void>, 4> threads;
  for (std::uint8_t number = 0; number < 4; ++number) {
    threads.at(number) = std::async(std::launch::async, [&, number] {
      const Stream stream{200U + number};
      for (Bytes round = 1; round < 300; ++round) {
        const DevicePtr own(pool->allocate(round * 100, stream));
        std::uint8_t byte = number;
        const HostSpan host{{from_pointer<Address>(&byte), 1}, nullptr};
        own.copy_from_host(host, stream, Completion::wait);
        common.moved_by(number).copy_from_device(own, 1, stream, stream);
        byte = 99;
        common.moved_by(number).copy_to_host(host, stream, Completion::wait);
        EXPECT_EQ(byte, number);
      }
    });
  }
  for (auto& thread : threads) thread.get();
  rig.guard->in_flight().finish();
  EXPECT(pool->usage().used == kKiB && common.shared_count() == 1);
}

TEST(memory_freed_during_a_capture_comes_back_when_the_cache_is_emptied) {
  const Guarded rig;
  std::array buffers{allocate_pinned(rig.guard, kMiB, {}, kMain),
                     allocate_unified(rig.guard, kMiB, kMain)};
  Capture capture(rig.guard->pool(), *rig.device, {1, 0}, {kSide});
  buffers = {};
  EXPECT(capture.end() && rig.device->used() > 0);
  rig.guard->in_flight().collect_all();
  EXPECT_EQ(rig.device->used() + rig.device->used_on_host(), 0);
}

TEST(buffers_and_pieces_outlive_an_external_stream) {
  const Guarded rig;
  const Stream stream = rig.device->create_external_stream();
  auto pool = std::make_shared<FixedPool>(allocate_device(rig.guard, kMiB, stream));
  auto piece = pool->allocate(kMiB, stream);
  rig.device->launch(stream, piece->range(), 1);
  rig.device->destroy_stream(stream);
  piece.reset();
  rig.device->launch(kSide, pool->allocate(kMiB, kSide)->range(), 2);
  pool.reset();
  EXPECT_EQ(live_in(rig), 0);
}

}  // namespace
}  // namespace torch_pool::testing
