#include "heap/heap.h"

#include <random>
#include <set>

#include "base/address_table.h"
#include "harness.h"

namespace torch_pool::testing {
namespace {

constexpr Address kBase{1ULL << 40U};

TEST(size_index_gives_the_exact_best_fit) {
  std::mt19937_64 random(1);
  const auto any_size = [&] { return kAlignment * (1 + (random() >> (30 + random() % 33))); };
  std::vector<Block> blocks(2000);
  std::set<std::pair<Bytes, Address>> expected;
  SizeIndex index;
  for (int step = 0; step < 50000; ++step) {
    const std::size_t at = random() % blocks.size();
    Block& block = blocks[at];
    if (expected.erase({block.size, block.address}) == 1) {
      index.erase(block);
    } else {
      block.address = kBase + (at * kAlignment);
      block.position = at * kAlignment;
      block.size = any_size();
      expected.emplace(block.size, block.address);
      index.insert(block);
    }
    const Bytes wanted = any_size();
    const auto best = expected.lower_bound({wanted, Address{}});
    const Block* found = index.best_fit(wanted);
    EXPECT(best == expected.end() ? found == nullptr : found && found->address == best->second);
  }
}

TEST(address_table_agrees_with_a_map) {
  std::mt19937_64 random(2);
  std::vector<int> records(20000);
  std::set<std::size_t> present;
  AddressTable<int> table;
  for (int step = 0; step < 200000; ++step) {
    const std::size_t at = random() % records.size();
    const Address address = kBase + (at * kAlignment);
    if (present.erase(at) == 1) {
      EXPECT(table.extract(address) == &records[at]);
    } else {
      EXPECT(table.find(address) == nullptr && table.extract(address) == nullptr);
      table.insert(address, records[at]);
      present.insert(at);
    }
  }
  EXPECT_EQ(table.size(), present.size());
  EXPECT(table.find(Address{}) == nullptr);
}

TEST(heap_merges_back_into_one_block) {
  std::mt19937_64 random(3);
  Heap heap;
  heap.add_segment({kBase, kGiB}, Stream{});
  std::vector<Block*> live;
  while (Block* block = heap.best_fit(kMiB, Stream{})) {
    heap.take(*block, kAlignment * (1 + random() % 2048));
    live.push_back(block);
  }
  std::ranges::shuffle(live, random);
  for (Block* block : live) heap.give_back(*block);
  heap.check_invariants();
  EXPECT(heap.best_fit(kGiB, Stream{})->fills_its_range());
}

TEST(heap_keeps_streams_apart_and_the_later_epoch) {
  Heap heap;
  Block& first = heap.add_segment({kBase, 2 * kMiB}, Stream{});
  heap.take(first, kMiB);
  heap.reassign(first, Stream{1});
  first.epoch = 7;
  heap.give_back(first);
  EXPECT(heap.best_fit(2 * kMiB, Stream{}) == nullptr);
  heap.join_free_neighbours(Stream{}, [](const Block&) { return true; });
  EXPECT_EQ(heap.best_fit(2 * kMiB, Stream{})->epoch, 7);
  heap.check_invariants();
}

TEST(heaps_that_get_the_same_calls_choose_alike_whatever_their_addresses) {
  const auto choices = [](bool rising) {
    Heap heap;
    std::map<Address, Bytes> numbers;
    for (Bytes number = 0; number < 4; ++number) {
      const Address start = kBase + ((rising ? number : 3 - number) * kGiB);
      numbers[heap.add_segment({start, 2 * kMiB}, Stream{}).address] = number;
    }
    std::vector<Bytes> chosen;
    while (Block* block = heap.best_fit(2 * kMiB, Stream{})) {
      heap.take(*block, 2 * kMiB);
      chosen.push_back(numbers.at(block->address));
    }
    return chosen;
  };
  EXPECT(choices(true) == std::vector<Bytes>({0, 1, 2, 3}) && choices(false) == choices(true));
}

TEST(a_limited_list_has_some_blocks_of_every_size_and_enough_bytes_of_each) {
  Heap heap;
  Address next{kGiB};
  for (const Bytes size : {kMiB, 8 * kMiB}) {
    for (int count = 0; count < 1000; ++count, next = next + size)
      heap.add_segment({next, size}, {});
  }
  heap.add_segment({next, kGiB}, {});
  EXPECT_EQ(heap.free_blocks().size(), 2001);
  EXPECT_EQ(heap.free_blocks(0, 0).size(), 64 + 64 + 1);
  EXPECT_EQ(heap.free_blocks(0, 800 * kMiB).size(), 800 + 100 + 1);
  EXPECT_EQ(heap.free_blocks(2 * kMiB, 0).back()->size, kGiB);
}

TEST(a_heap_forgets_streams_that_own_no_block) {
  Heap heap;
  Block& kept = heap.add_segment({kBase, kMiB}, Stream{1});
  heap.take(kept, kMiB);
  for (std::uintptr_t stream = 2; stream < 2000; ++stream) {
    heap.remove_range(heap.add_segment({kBase + kMiB, kMiB}, Stream{stream}));
    EXPECT_LE(heap.lanes().size(), 256);
  }
  heap.drop_unused_lanes();
  EXPECT_EQ(heap.lanes().size(), 1);
  EXPECT(&heap.give_back(kept) == heap.best_fit(kMiB, Stream{1}));
  heap.check_invariants();
}

}  // namespace
}  // namespace torch_pool::testing
