#include "features/cold_pages.h"

#include <unordered_set>

namespace torch_pool {
namespace {

Bytes used_bytes_in(Range home, Block& near) {
  Bytes used = 0;
  for (const Block* block : blocks_over(home, near)) {
    used += block->is_free() || block->state == BlockState::withdrawn_free
                ? 0
                : block->range().within(home).size;
  }
  return used;
}

bool may_move(const Block* block, const Migrations::Turn& turn) {
  return block != nullptr && area_of(*block).backing == Backing::paged && !is_shared(*block) &&
         std::ranges::count(turn.spaces(), &area_of(*block).space) > 0;
}

}  // namespace

std::vector<ColdPage> coldest_pages(Arena& arena, PageTable& table, const Migrations::Turn& turn,
                                    std::span<const Address> blocks, Bytes size,
                                    bool counts_host_pages) {
  std::vector<ColdPage> pages;
  std::unordered_set<const Block*> seen;
  std::map<Address, Bytes> warm_bytes;  // In each page that a cold block touches.
  Bytes found = 0;
  for (const Address start : blocks) {
    if (found >= size) break;
    Block* block = arena.live().find(start);
    if (!may_move(block, turn) || !seen.insert(block).second) continue;
    if (Loan* loan = loan_of(*block)) arena.loans().settle(*loan, table);
    for (Address at = start; at < block->end() && found < size;) {
      const Home home = table.home_at(at);
      at = home.range.end();
      const auto [warm, is_new] = warm_bytes.try_emplace(home.range.start);
      if (is_new) warm->second = used_bytes_in(home.range, *block);
      warm->second -= block->range().within(home.range).size;
      if (warm->second > 0) continue;
      pages.push_back({&area_of(*block), home, start});
      if (counts_host_pages || home.place == Place::device) found += home.range.size;
    }
  }
  return pages;
}

}  // namespace torch_pool
