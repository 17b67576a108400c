// Devices and drivers that offer less.

#include "rig.h"

namespace torch_pool::testing {
namespace {

void expect_plain_with_one_warning(Rig& rig, const std::string& reason) {
  rig.fragment(10, 30 * kMiB);
  rig.use(100);
  EXPECT(rig.pool.stats().segments.all.current > 0);
  EXPECT_EQ(rig.warnings.size(), 1);
  EXPECT(rig.warnings[0].find(reason) != std::string::npos);
}

TEST(a_device_without_virtual_memory_gets_plain_segments) {
  DeviceTraits traits = device_of(kGiB);
  traits.has_virtual_memory = false;
  Rig rig(traits);
  expect_plain_with_one_warning(rig, "does not support it");
  rig.finish();
}

TEST(virtual_memory_that_fails_in_use_falls_back) {
  for (const std::string_view broken :
       {"reserve_addresses", "create_page", "map", "grant_access"}) {
    Rig rig(kGiB);
    rig.device->set_saboteur([&](std::string_view call) {
      if (call == broken) throw DriverError("device not ready");
    });
    expect_plain_with_one_warning(rig, "device not ready");
    rig.finish();
  }
}

TEST(a_later_failure_is_reported_and_does_not_end_paging) {
  Rig rig(kGiB);
  rig.use(8 * kMiB);
  rig.device->set_saboteur([](std::string_view call) {
    if (call == "grant_access") throw DriverError("illegal address");
  });
  EXPECT_THROWS(DriverError, rig.use(64 * kMiB), "illegal address");
  EXPECT_EQ(rig.device->used(), 8 * kMiB);
  rig.device->set_saboteur({});
  rig.use(64 * kMiB);
  EXPECT(rig.warnings.empty() && rig.pool.stats().segments.all.current == 0);
  rig.finish();
}

TEST(without_fences_streams_share_memory_only_at_the_limit) {
  Rig rig(kGiB, {.fences = false});
  rig.free(rig.use(400 * kMiB, kSide));
  rig.device->synchronize();
  rig.use(400 * kMiB);
  EXPECT(rig.held() == 800 * kMiB && rig.activity().host_waits == 0);
  rig.use(400 * kMiB);
  EXPECT(rig.activity().host_waits == 1 && rig.activity().fences == 0);
  rig.finish();
}

void churn(Rig& rig) {
  for (Bytes round = 0; round < 100; ++round) {
    const std::vector<Range> kept = rig.fragment(8, 16 * kMiB);
    rig.free(rig.use((90 + round % 7 * 10) * kMiB));
    for (const Range& block : kept) rig.free(block);
    rig.free(rig.use(kMiB));
    rig.pool.check_invariants();
  }
}

TEST(few_addresses_are_enough) {
  Rig rig({.capacity = 256 * kMiB, .address_budget = 768 * kMiB});
  churn(rig);
  EXPECT(rig.warnings.empty());
  rig.finish();
}

TEST(running_out_of_addresses_says_so) {
  Rig rig({.capacity = kGiB, .address_budget = 100 * kMiB});
  EXPECT_THROWS(OutOfMemory, rig.use(200 * kMiB), "ulimit -v");
  rig.use(50 * kMiB);
}

TEST(stale_mappings_stay_bounded_when_no_fence_ever_passes) {
  Rig rig({.capacity = 64 * kMiB}, {.slack = 0, .fences = false});
  for (int round = 0; round < 200; ++round) {
    rig.free(rig.use(16 * kMiB));
    std::vector<Range> small(16);
    for (Range& block : small) block = rig.use(kMiB);
    for (const Range& block : small) rig.free(block);
    rig.pool.observation().reset_totals();
    EXPECT_LE(rig.device->resources(), 400);
  }
  rig.finish();
}

TEST(the_driver_is_asked_before_the_device_is_called_full) {
  for (const bool virtual_memory : {true, false}) {
    Rig rig(kGiB, {.virtual_memory = virtual_memory});
    rig.device->set_unreported(kGiB);
    rig.pool.reserve(100 * kMiB);
    rig.free(rig.use(300 * kMiB));
    rig.use(700 * kMiB);
    EXPECT_THROWS(OutOfMemory, rig.use(400 * kMiB), "out of memory");
    rig.pool.unreserve(100 * kMiB);
    rig.finish();
  }
}

}  // namespace
}  // namespace torch_pool::testing
