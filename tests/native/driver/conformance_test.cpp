// What the pool assumes of a driver. These run on the simulated device and on a real GPU, so that
// the simulation cannot drift.

#include <algorithm>
#include <array>

#include "driver/cuda_driver.h"
#include "driver/pinned_buffer.h"
#include "harness.h"
#include "sim/sim_driver.h"

namespace torch_pool::testing {
namespace {

constexpr Bytes kPage = 2 * kMiB;
constexpr const char* kAnyReason = ": ";  // Both drivers put a colon before their reason.

std::shared_ptr<Driver> open_device() {
#ifdef TORCH_POOL_WITH_CUDA
  return open_cuda_device(0);
#else
  auto device = std::make_shared<SimDriver>(DeviceTraits{.capacity = kGiB});
  device->set_lagging(true);
  return device;
#endif
}

template <typename Value>
Value present(const std::optional<Value>& value) {
  if (!value) fail("the driver had no memory or addresses to give");
  return *value;
}

/// Four pages' worth of addresses, and two pages.
struct Bench {
  Bench() = default;
  Bench(const Bench&) = delete;
  Bench& operator=(const Bench&) = delete;
  ~Bench() {
    driver->attempt([&] {
      driver->synchronize();
      for (const Range& range : mapped) driver->unmap(range);
      for (const PageHandle page : pages) driver->release_page(page);
      driver->free_addresses({base, 4 * kPage});
    });
  }

  [[nodiscard]] Range slot(Bytes index) const { return {base + (index * kPage), kPage}; }
  Range map(Bytes index, PageHandle page) {
    driver->map(slot(index), page);
    mapped.push_back(slot(index));
    driver->grant_access(slot(index), std::array{0});
    return slot(index);
  }
  [[nodiscard]] bool holds(Range range, std::uint8_t value) const {
    std::vector<std::uint8_t> bytes(range.size);
    driver->synchronize();
    driver->copy(Stream{}, from_pointer<Address>(bytes.data()), range);
    wait_for(*driver, Stream{});
    return std::ranges::count(bytes, value) == std::ssize(bytes);
  }
  /// Queues enough work that a real GPU is still busy when the host goes on.
  void keep_busy(Stream stream, Range range) const {
    for (int round = 0; round < 200; ++round) driver->fill(stream, range, 0xEE);
  }

  std::shared_ptr<Driver> driver = open_device();
  Address base = present(driver->reserve_addresses(4 * kPage));
  std::vector<PageHandle> pages{present(driver->create_page(kPage)),
                                present(driver->create_page(kPage))};
  std::vector<Range> mapped;
};

TEST(driver_reports_its_traits) {
  const auto driver = open_device();
  EXPECT_EQ(driver->traits().granularity, kPage);
  EXPECT(driver->traits().has_virtual_memory);
  EXPECT_LE(driver->free_memory(), driver->traits().capacity);
}

TEST(driver_writes_across_the_seam_of_two_pages) {
  Bench bench;
  bench.map(0, bench.pages[1]);
  bench.map(1, bench.pages[0]);
  bench.driver->grant_access({bench.base, 2 * kPage}, std::array{0});
  const Range seam{bench.base + kMiB, kPage};
  bench.driver->fill(Stream{}, seam, 7);
  EXPECT(bench.holds(seam, 7));
}

TEST(driver_keeps_stream_order_across_two_addresses_of_a_page) {
  Bench bench;
  const Range old_home = bench.map(0, bench.pages[0]);
  bench.keep_busy(Stream{}, old_home);
  const Range new_home = bench.map(2, bench.pages[0]);
  bench.driver->fill(Stream{}, new_home, 9);
  EXPECT(bench.holds(old_home, 9));
}

TEST(driver_keeps_a_pages_contents_when_it_is_mapped_elsewhere) {
  Bench bench;
  bench.driver->fill(Stream{}, bench.map(0, bench.pages[0]), 3);
  bench.driver->synchronize();
  bench.driver->unmap(bench.slot(0));
  bench.mapped.clear();
  bench.driver->fill(Stream{}, bench.map(0, bench.pages[1]), 4);
  EXPECT(bench.holds(bench.map(1, bench.pages[0]), 3));
}

TEST(driver_maps_a_page_again_after_a_grant_that_followed_a_mapping) {
  Bench bench;
  const auto unmap = [&](Bytes index) {
    bench.driver->unmap(bench.slot(index));
    std::erase_if(bench.mapped,
                  [&](Range range) { return range.start == bench.slot(index).start; });
  };
  bench.map(0, bench.pages[0]);
  bench.map(1, bench.pages[0]);
  unmap(0);
  bench.map(2, bench.pages[0]);
  bench.driver->grant_access(bench.slot(1), std::array{0});
  unmap(2);
  bench.driver->fill(Stream{}, bench.map(3, bench.pages[0]), 8);
  EXPECT(bench.holds(bench.slot(1), 8));
}

TEST(driver_refuses_bad_mappings) {
  Bench bench;
  Driver& driver = *bench.driver;
  bench.pages.push_back(present(driver.create_page(2 * kPage)));
  bench.map(0, bench.pages[0]);
  EXPECT_THROWS(DriverError, driver.map(bench.slot(0), bench.pages[1]), kAnyReason);
  EXPECT_THROWS(DriverError, driver.map(bench.slot(1), bench.pages[2]), kAnyReason);
  EXPECT_THROWS(DriverError, driver.map({bench.slot(1).start + 512, kPage}, bench.pages[1]),
                kAnyReason);
  EXPECT_THROWS(DriverError, driver.grant_access(bench.slot(3), std::array{0}), kAnyReason);
  EXPECT_THROWS(DriverError, driver.create_page(kPage + 512), kAnyReason);
  bench.driver->fill(Stream{}, bench.slot(0), 1);
  EXPECT(bench.holds(bench.slot(0), 1));
}

TEST(driver_says_full_without_throwing) {
  const auto driver = open_device();
  const Bytes too_much = round_up(2 * driver->traits().capacity, kPage);
  EXPECT(!driver->create_page(too_much));
  EXPECT(!driver->allocate_segment(too_much));
  driver->release_page(present(driver->create_page(kPage)));
}

TEST(driver_orders_streams_by_event) {
  Bench bench;
  Driver& driver = *bench.driver;
  const Range page = bench.map(0, bench.pages[0]);
  const std::array streams{driver.create_stream(), driver.create_stream()};
  bench.keep_busy(streams[1], page);
  const Event event(driver, driver.record_event(streams[1]));
  driver.stream_wait(streams[0], event.handle());
  driver.fill(streams[0], page, 5);
  EXPECT(bench.holds(page, 5));
  EXPECT(event.has_passed() && !driver.is_capturing(streams[0]));
  for (const Stream stream : streams) driver.destroy_stream(stream);
}

TEST(driver_waits_for_every_stream_and_knows_which_ones_last) {
  Bench bench;
  Driver& driver = *bench.driver;
  const std::array streams{driver.create_stream(), driver.create_stream()};
  bench.keep_busy(streams[0], bench.map(0, bench.pages[0]));
  bench.keep_busy(streams[1], bench.map(1, bench.pages[1]));
  const Event first(driver, driver.record_event(streams[0]));
  const Event second(driver, driver.record_event(streams[1]));
  driver.synchronize();
  EXPECT(first.has_passed() && second.has_passed());
  for (const Stream stream : {Stream{}, streams[0], streams[1]}) {
    EXPECT(driver.is_lasting(stream) && std::ranges::count(driver.lasting_streams(), stream) == 1);
  }
  for (const Stream stream : streams) driver.destroy_stream(stream);
  EXPECT_EQ(std::ranges::count(driver.lasting_streams(), streams[0]), 0);
}

TEST(driver_imports_an_exported_page) {
  Bench bench;
  bench.driver->fill(Stream{}, bench.map(0, bench.pages[1]), 6);
  bench.pages.push_back(
      bench.driver->import_page(bench.driver->export_page(bench.pages[1]), kPage));
  EXPECT(bench.holds(bench.map(1, bench.pages[2]), 6));
}

TEST(driver_serves_plain_segments) {
  const Bench bench;
  const Range segment{present(bench.driver->allocate_segment(kPage)), kPage};
  EXPECT_EQ(raw(segment.start) % 512, 0);
  bench.driver->fill(Stream{}, segment, 8);
  EXPECT(bench.holds(segment, 8));
  bench.driver->free_segment(segment.start);
}

TEST(driver_maps_host_pages_beside_device_pages) {
  Bench bench;
  bench.pages.push_back(present(bench.driver->create_host_page(kPage)));
  bench.map(0, bench.pages[0]);
  bench.map(1, bench.pages[2]);
  const Range seam{bench.base + kMiB, kPage};
  bench.driver->fill(Stream{}, seam, 11);
  bench.driver->copy(Stream{}, bench.map(2, bench.pages[1]).start, seam);
  EXPECT(bench.holds(seam, 11) && bench.holds(bench.slot(2), 11));
  EXPECT(bench.driver->export_page(bench.pages[2]).is_open());
}

TEST(driver_times_a_stretch_of_a_stream) {
  Bench bench;
  const Event start(*bench.driver, bench.driver->record_timed_event(Stream{}));
  bench.keep_busy(Stream{}, bench.map(0, bench.pages[0]));
  const Event end(*bench.driver, bench.driver->record_timed_event(Stream{}));
  end.host_wait();
  const double seconds = bench.driver->seconds_between(start.handle(), end.handle());
  EXPECT(seconds >= 0 && seconds < 60);
}

TEST(driver_copies_through_pinned_memory_in_stream_order) {
  for (const bool write_combined : {false, true}) {
    Bench bench;
    Driver& driver = *bench.driver;
    const PinnedBuffer pinned(bench.driver, 32 * kMiB, {.write_combined = write_combined});
    EXPECT(driver.is_pinned(pinned.range().start + 100));
    EXPECT(!driver.is_pinned(from_pointer<Address>(&bench)));
    bench.keep_busy(Stream{}, bench.map(0, bench.pages[0]));
    driver.fill(Stream{}, bench.slot(0), 12);
    driver.copy(Stream{}, pinned.range().start, bench.slot(0));
    driver.copy(Stream{}, bench.map(1, bench.pages[1]).start, {pinned.range().start, kPage});
    EXPECT(bench.holds(bench.slot(1), 12));
    EXPECT_EQ(*to_pointer<std::uint8_t*>(pinned.range().start), 12);
  }
  EXPECT(!open_device()->allocate_pinned(64 * kTiB, {}));
}

TEST(driver_serves_unified_memory_to_both_sides) {
  const Bench bench;
  const Range unified{present(bench.driver->allocate_unified(kPage)), kPage};
  bench.driver->fill(Stream{}, unified, 13);
  bench.driver->synchronize();
  EXPECT_EQ(*to_pointer<std::uint8_t*>(unified.start), 13);
  bench.driver->free_segment(unified.start);
}

TEST(driver_reads_back_the_schedule_and_a_streams_options) {
  const auto driver = open_device();
  for (const Schedule schedule :
       {Schedule::spin, Schedule::yield, Schedule::blocking_sync, Schedule::automatic}) {
    driver->set_schedule(schedule);
    EXPECT(driver->schedule() == schedule);
  }
  const Stream stream = driver->create_stream({-1000, false});
  const StreamOptions options = driver->options_of(stream);
  EXPECT(options.priority < 0 && options.priority > -1000 && !options.non_blocking);
  driver->destroy_stream(stream);
}

}  // namespace
}  // namespace torch_pool::testing
