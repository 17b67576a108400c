// The parts that own physical memory, without a pool around them.

#include "rig.h"

namespace torch_pool::testing {
namespace {

struct Store {
  SimDriver device{device_of(kGiB)};
  Stats stats;
  ActivityLog activity;
  PageStore pages{device, activity};
  Budget budget{device.traits(), stats, pages.grants};
};

TEST(a_grant_counts_against_the_budget_until_it_is_dropped) {
  Store store;
  Budget& budget = store.budget;
  budget.apply({.budget = Quantity{100 * kMiB}, .headroom = Quantity{10 * kMiB}});
  store.stats.held_bytes.add(SizeClass::large, 40 * kMiB);
  {
    const Grant coming = store.pages.grants.coming(20 * kMiB);
    const Grant leaving = store.pages.grants.leaving(8 * kMiB);
    EXPECT_EQ(budget.room_under_limit(), 32 * kMiB);
    EXPECT(budget.room_at_limit(50 * kMiB) == 30 * kMiB &&
           budget.usual_room(50 * kMiB) == 20 * kMiB);
  }
  EXPECT(budget.room_under_limit() == 60 * kMiB && budget.room_on_credit(kMiB) == 40 * kMiB);
  EXPECT(!budget.room_on_credit(41 * kMiB));
}

TEST(a_paused_space_takes_no_more_of_the_floor_than_is_reserved) {
  Store store;
  Budget& budget = store.budget;
  budget.reserve(10 * kMiB);
  budget.pause_floor(&store, 12 * kMiB);
  EXPECT(budget.floor() == 0 && budget.floor_of_paused(&store) == 10 * kMiB);
  budget.unreserve(4 * kMiB);
  budget.resume_floor(&store);
  EXPECT_EQ(budget.floor(), 6 * kMiB);
}

TEST(pages_that_swap_places_can_be_granted_to_a_peer_and_mapped_again) {
  Store store;
  PageStore& pages = store.pages;
  const Range range{store.device.reserve_addresses(8 * kMiB).value_or(Address{}), 8 * kMiB};
  const auto slot = [&](Bytes index) { return range.start + (index * 2 * kMiB); };
  Pages made;
  for (Bytes index = 0; index < 2; ++index) {
    made.push_back(pages.supply.create(2 * kMiB, Place::device));
    pages.mapper.map(slot(index), *made.back());
  }
  // Each page loses its first mapping to the other.
  pages.mapper.map(
      std::array{Mapper::Mapping{slot(0), made[1].get()}, Mapper::Mapping{slot(1), made[0].get()}});
  pages.mapper.map(slot(2), *made[0]);
  pages.mapper.unmap({slot(1), 2 * kMiB});
  pages.mapper.add_peer(1);
  pages.mapper.map(slot(3), *made[0]);
  EXPECT(pages.mapper.page_at(slot(0)) == made[1].get() &&
         pages.mapper.page_at(slot(3)) == made[0].get());
  EXPECT_EQ(pages.mapper.mapped_bytes(), 6 * kMiB);
  PageSupply::Batch batch;
  pages.supply.retire(std::move(made), batch);
  pages.supply.release(std::move(batch));
  store.device.free_addresses(range);
}

TEST(a_page_that_the_driver_does_not_take_back_counts_until_it_does) {
  Store store;
  PageStore& pages = store.pages;
  const Range range{store.device.reserve_addresses(4 * kMiB).value_or(Address{}), 4 * kMiB};
  Pages made;
  made.push_back(pages.supply.create(2 * kMiB, Place::device));
  for (const Address start : {range.start, range.start + (2 * kMiB)})
    pages.mapper.map(start, *made[0]);
  EXPECT_EQ(pages.mapper.mapped_bytes(), 4 * kMiB);
  PageSupply::Batch batch;
  pages.supply.retire(std::move(made), batch);
  store.device.set_saboteur([](std::string_view call) {
    if (call == "release_page") throw DriverError("injected");
  });
  pages.supply.release(std::move(batch));
  EXPECT(pages.grants.device.leaving == 2 * kMiB && store.device.ignored_errors() == 1);
  store.device.set_saboteur({});
  pages.supply.release();
  EXPECT_EQ(pages.grants.device.leaving + pages.mapper.mapped_bytes() + store.device.used(), 0);
}

TEST(threads_learn_of_each_others_tickets_but_not_of_their_own) {
  Transit transit;
  const Transit::Moment start = transit.now();
  const auto open_and_close = [&] { const Transit::Ticket ticket(transit); };
  open_and_close();
  EXPECT(!transit.wait_for_others_since(start));
  std::thread(open_and_close).join();
  open_and_close();
  EXPECT(transit.wait_for_others_since(start) && !transit.wait_for_others_since(transit.now()));
}

}  // namespace

}  // namespace torch_pool::testing
