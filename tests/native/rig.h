#pragma once

#include <memory>
#include <vector>

#include "harness.h"
#include "pool/pool.h"
#include "sim/sim_driver.h"

namespace torch_pool::testing {

inline constexpr Stream kMain{0};
inline constexpr Stream kSide{101};
inline constexpr Stream kThird{102};

/// Few enough addresses for ThreadSanitizer.
inline DeviceTraits device_of(Bytes capacity) {
  return {.capacity = capacity, .address_budget = 64 * capacity};
}

/// Waits for the device, and reads one byte.
inline std::uint8_t byte_on(Driver& device, Address address) {
  std::uint8_t byte = 0;
  device.synchronize();
  device.copy(kMain, from_pointer<Address>(&byte), {address, 1});
  device.synchronize();
  return byte;
}

/// A pool on a simulated device whose streams lag.
struct Rig {
  explicit Rig(const DeviceTraits& traits, const Settings& settings = {},
               const std::shared_ptr<SimMachine>& machine = std::make_shared<SimMachine>())
      : device(std::make_shared<SimDriver>(traits, machine)),
        pool(device, settings,
             {.warn = [this](const std::string& text) { warnings.push_back(text); }}) {
    device->set_lagging(true);
  }
  explicit Rig(Bytes capacity, const Settings& settings = {})
      : Rig(device_of(capacity), settings) {}

  /// Allocates, and queues a kernel on the block as its new owner.
  Range use(Bytes size, Stream stream = kMain, Backing backing = Backing::paged) {
    const Range block = allocate(size, stream, backing);
    device->launch(stream, block, ++last_owner);
    last_stream = stream;
    return block;
  }
  /// Allocates, and queues a kernel that writes `value` into each of the block's pages.
  Range stamp(Bytes size, std::uint8_t value, Tag region = nullptr) {
    const Range block = pool.allocate({size, {kMain}, Backing::paged, region}).block;
    for (Bytes at = 0; at < size; at += 2 * kMiB) device->fill(kMain, {block.start + at, 1}, value);
    device->fill(kMain, {block.start + (block.size - 1), 1}, value);
    return block;
  }
  [[nodiscard]] bool holds(Range block, std::uint8_t value) const {
    for (Bytes at = 0; at < block.size; at += 2 * kMiB) {
      if (byte_on(*device, block.start + at) != value) return false;
    }
    return byte_on(*device, block.start + (block.size - 1)) == value;
  }
  Range allocate(Bytes size, Stream stream = kMain, Backing backing = Backing::paged) {
    return pool.allocate({size, {stream}, backing}).block;
  }
  void free(Range block) { EXPECT(pool.free(block.start)); }

  /// Queues a kernel on the latest block from another stream too, and tells the pool.
  void also_use(Range block, Stream stream) {
    const Event written(*device, device->record_event(last_stream));
    device->stream_wait(stream, written.handle());
    device->launch(stream, block, last_owner);
    EXPECT(pool.record_stream(block.start, *device, stream));
  }

  /// Allocates `count` blocks, frees every other one, and returns the rest.
  std::vector<Range> fragment(int count, Bytes size) {
    std::vector<Range> all;
    all.reserve(static_cast<std::size_t>(count));
    for (int made = 0; made < count; ++made) all.push_back(use(size));
    std::vector<Range> kept;
    for (std::size_t at = 0; at < all.size(); ++at) {
      at % 2 == 0 ? free(all[at]) : kept.push_back(all[at]);
    }
    return kept;
  }

  void set_limit(Bytes limit) {
    pool.configure([&](Settings& settings) { settings.budget = Quantity{limit}; });
  }

  Bytes held() { return pool.stats().held_bytes.all.current; }
  Activity activity() { return pool.stats().activity; }

  /// Frees everything, and proves that nothing leaked and that the whole device is usable again.
  void finish() {
    pool.check_invariants();
    for (const SegmentView& segment : pool.snapshot().segments) {
      for (const BlockView& block : segment.blocks) {
        if (block.state == BlockState::live) free(block.range);
      }
    }
    pool.trim({});
    pool.check_invariants();
    EXPECT_EQ(held(), 0);
    EXPECT_EQ(device->used(), 0);
    pool.release_pause_memory();
    EXPECT_EQ(device->used_on_host(), 0);
    pool.configure([](Settings& settings) { settings = {}; });
    device->set_neighbour(0);
    free(allocate(round_down(device->traits().capacity, 2 * kMiB)));
    pool.trim({});
    EXPECT_EQ(device->resources(), 0);
  }

  std::shared_ptr<SimDriver> device;
  std::vector<std::string> warnings;
  Pool pool;
  std::uint64_t last_owner = 0;
  Stream last_stream{};
};

/// Runs `scenario` once for each driver call that `step` makes in it, with that call failing.
/// The scenario gets a function that runs a step and says whether it got through.
template <typename Scenario>
void fail_each_call(Bytes capacity, const Settings& settings, const Scenario& scenario) {
  int calls = 1;
  for (int doomed = 0; calls >= doomed; ++doomed) {
    Rig rig(capacity, settings);
    scenario(rig, [&](const auto& step) {
      calls = 0;
      rig.device->set_saboteur([&](std::string_view) {
        if (calls++ == doomed) throw DriverError("injected");
      });
      const bool passed = rig.device->attempt(step);
      rig.device->set_saboteur({});
      rig.pool.check_invariants();
      return passed;
    });
    rig.finish();
  }
  EXPECT(calls > 3);
}

/// A capture as PyTorch makes one: the route opens first, and its filter takes capturing streams.
class Capture {
 public:
  Capture(Pool& pool, SimDriver& device, const PoolId& id, std::vector<Stream> streams,
          Tag region = nullptr)
      : pool_(pool), device_(device), id_(id), streams_(std::move(streams)) {
    auto filter = [active = active_, streams = streams_](Stream stream) {
      return *active && std::ranges::count(streams, stream) > 0;
    };
    pool.private_pools().begin_route(id, filter, streams_.front(), region);
    for (const Stream stream : streams_) device.begin_capture(stream);
    *active_ = true;
  }
  Capture(Rig& rig, const PoolId& id, std::vector<Stream> streams = {kSide})
      : Capture(rig.pool, *rig.device, id, std::move(streams)) {}

  /// Ends the capture without closing the route, as PyTorch does when a capture fails.
  bool abandon() {
    *active_ = false;
    bool valid = true;
    for (const Stream stream : streams_) valid = device_.end_capture(stream) && valid;
    return valid;
  }

  /// False if anything destroyed the capture.
  [[nodiscard]] bool end() {
    const bool valid = abandon();
    pool_.end_route(id_, streams_.front());
    return valid;
  }

 private:
  Pool& pool_;
  SimDriver& device_;
  PoolId id_;
  std::vector<Stream> streams_;
  std::shared_ptr<std::atomic<bool>> active_ = std::make_shared<std::atomic<bool>>(false);
};

}  // namespace torch_pool::testing
