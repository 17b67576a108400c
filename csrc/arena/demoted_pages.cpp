#include "arena/demoted_pages.h"

#include "arena/block_notes.h"

namespace torch_pool {

void DemotedPages::add(Range home, Block& near) {
  Entry& entry = entries_.emplace(home.start, Entry{&area_of(near), home}).first->second;
  bytes_ += home.size;
  for (Block* block : blocks_over(home, near)) {
    if (block->is_used()) {
      notes_of(*block).is_demoted = true;
    } else {
      withdraw(entry, *block);
    }
  }
}

// From the top down, because a block keeps whatever lies below the part that is withdrawn.
void DemotedPages::withdraw_from(Block& block) {
  const Range range = block.range();
  for (auto at = entries_.lower_bound(range.end()); at != entries_.begin();) {
    Entry& entry = (--at)->second;
    if (!entry.home.overlaps(range)) return;
    withdraw(entry, block);
  }
}

void DemotedPages::withdraw(Entry& entry, Block& block) {
  Block& part = entry.area->withdraw(block, block.range().within(entry.home));
  entry.unused.push_back(&part);
  entry.unused_bytes += part.size;
  unused_bytes_ += part.size;
}

Bytes DemotedPages::restore(Range range) {
  const Bytes before = bytes_;
  for (auto at = entries_.lower_bound(range.start); at != entries_.end() && at->first < range.end();
       at = entries_.erase(at)) {
    const Entry& entry = at->second;
    for (Block* block : entry.unused) entry.area->restore(*block);
    bytes_ -= entry.home.size;
    unused_bytes_ -= entry.unused_bytes;
  }
  return before - bytes_;
}

std::vector<DemotedPages::Entry> DemotedPages::take_idle(Epoch passed) {
  std::vector<Entry> idle;
  std::erase_if(entries_, [&](const auto& pair) {
    const Entry& entry = pair.second;
    const auto is_clean = [&](const Block* block) { return block->epoch <= passed; };
    if (entry.unused_bytes < entry.home.size || !entry.area->space.is_present() ||
        !std::ranges::all_of(entry.unused, is_clean)) {
      return false;
    }
    for (Block* block : entry.unused) entry.area->hollow(*block);
    bytes_ -= entry.home.size;
    unused_bytes_ -= entry.home.size;
    idle.push_back({entry.area, entry.home});
    return true;
  });
  return idle;
}

bool DemotedPages::has_idle() const {
  return std::ranges::any_of(
      entries_, [](const auto& pair) { return pair.second.unused_bytes == pair.second.home.size; });
}

bool DemotedPages::has_any_in(const Space& space) const {
  return std::ranges::any_of(entries_,
                             [&](const auto& pair) { return &pair.second.area->space == &space; });
}

}  // namespace torch_pool
