// The parts that keep stream order, without a pool around them.

#include "rig.h"

namespace torch_pool::testing {
namespace {

struct Ordered {
  Ordered() { device->set_lagging(true); }

  void queue_work(Stream stream) const { device->fill(stream, memory, 1); }

  std::shared_ptr<SimDriver> device = std::make_shared<SimDriver>(device_of(kGiB));
  Range memory{device->allocate_segment(2 * kMiB).value_or(Address{}), 1};
  ActivityLog activity;
  StreamOrder order{device, activity};
};

TEST(a_fence_passes_once_every_stream_has_finished_what_came_before_it) {
  Ordered rig;
  Timeline& timeline = rig.order.timeline;
  for (const Stream stream : {kSide, kThird}) rig.queue_work(stream);
  const Epoch epoch = timeline.now();
  timeline.record();
  rig.queue_work(kSide);
  rig.device->advance(kSide, 1);
  timeline.poll();
  EXPECT(timeline.covers(epoch) && timeline.passed() < epoch && timeline.now() > epoch);
  rig.device->advance(kThird, 1);
  timeline.poll();
  EXPECT(timeline.passed() == epoch && timeline.outstanding().empty());
}

TEST(a_poll_queries_one_event_for_each_busy_stream) {
  Ordered rig;
  PendingFrees& pending = rig.order.pending;
  std::vector<Block> blocks(100);
  for (Block& block : blocks) {
    rig.queue_work(kSide);
    pending.add(block, {{rig.device.get(), kSide}});
  }
  rig.device->advance(kSide, 2);
  int queries = 0;
  rig.device->set_saboteur([&](std::string_view) { ++queries; });
  pending.poll();
  rig.device->set_saboteur({});
  EXPECT(queries == 3 && pending.take_finished() == std::vector({blocks.data(), &blocks[1]}));
  pending.wait_for_all();
  EXPECT(pending.take_finished().size() == 98 && pending.empty());
}

}  // namespace

}  // namespace torch_pool::testing
