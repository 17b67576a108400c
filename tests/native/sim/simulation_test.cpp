// The simulated device has to catch the mistakes that the other tests rely on it to catch.

#include <array>

#include "rig.h"

namespace torch_pool::testing {
namespace {

constexpr Bytes kPage = 2 * kMiB;

/// One page, mapped at the first two of `slots` addresses.
struct Aliased {
  explicit Aliased(Bytes slots = 2) : device({.capacity = kGiB}) {
    device.set_lagging(true);
    base = device.reserve_addresses(slots * kPage).value_or(Address{});
    const PageHandle page = device.create_page(kPage).value_or(PageHandle{});
    for (Bytes index = 0; index < slots; ++index) device.map(slot(index), page);
    device.grant_access({base, slots * kPage}, std::array{0});
  }
  [[nodiscard]] Range slot(Bytes index) const { return {base + (index * kPage), kPage}; }

  SimDriver device;
  Address base{};
};

TEST(simulation_sees_a_race_through_two_addresses) {
  Aliased page;
  page.device.launch(kMain, page.slot(0), 1);
  EXPECT_THROWS(std::logic_error, page.device.launch(kSide, page.slot(1), 2), "race");
  const Event event(page.device, page.device.record_event(kMain));
  page.device.stream_wait(kSide, event.handle());
  page.device.launch(kSide, page.slot(1), 2);
  EXPECT(!event.has_passed());
  page.device.advance(kSide, 1);
  EXPECT(event.has_passed());
}

TEST(simulation_sees_an_early_unmap_and_a_stale_address) {
  Aliased page;
  page.device.launch(kMain, page.slot(0), 1);
  EXPECT_THROWS(std::logic_error, page.device.unmap(page.slot(0)), "queued work");
  page.device.synchronize();
  page.device.unmap(page.slot(0));
  EXPECT_THROWS(std::logic_error, page.device.launch(kMain, page.slot(0), 1), "not mapped");
}

TEST(simulation_lets_the_default_stream_destroy_a_blocking_streams_capture) {
  SimDriver device(device_of(kGiB));
  const Stream stream = device.create_stream({.non_blocking = false});
  device.begin_capture(stream);
  EXPECT(device.is_capturing(kMain));
  EXPECT_THROWS(DriverError, device.record_event(kMain), "capture");
  EXPECT(!device.end_capture(stream));
}

TEST(simulation_sees_a_destroyed_stream_and_a_call_under_a_lock) {
  SimDriver device(device_of(kGiB));
  const Stream stream = device.create_external_stream();
  device.destroy_stream(stream);
  EXPECT_THROWS(std::logic_error, device.is_capturing(stream), "destroyed");
  SpinLock mutex;
  const std::scoped_lock lock(mutex);
  EXPECT_THROWS(std::logic_error, device.free_memory(), "under a lock");
}

TEST(simulation_holds_more_mappings_than_the_kernel_allows) {
  constexpr Bytes kSlots = 70000;
  Aliased page(kSlots);
  page.device.fill(kMain, {page.slot(kSlots - 1).start, 1}, 42);
  EXPECT_EQ(byte_on(page.device, page.base), 42);
}

}  // namespace
}  // namespace torch_pool::testing
