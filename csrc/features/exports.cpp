#include "features/exports.h"

namespace torch_pool {

std::optional<Share> Exports::share(Address address) {
  Arena::Lock lock = arena_.lock();
  Block* block = arena_.live_block_around(address);
  if (block == nullptr) return std::nullopt;
  if (area_of(*block).is_absent()) throw PauseError("cannot share a tensor that is paused");
  if (Loan* loan = loan_of(*block)) arena_.loans().settle(*loan, pages_.table);
  const bool is_plain = area_of(*block).backing == Backing::plain;
  Share share{
      0, block->range(), is_plain ? backed_stretch_around(*block) : pages_under(*block), {}};
  if (is_plain) {
    lock.unlock();
    share.segment_token = segments_.export_segment(share.memory.start);
    lock.lock();
    block = arena_.live().find(share.block.start);
    if (block == nullptr) return std::nullopt;
  } else if (!pages_.driver.traits().can_export_pages) {
    throw Error(
        "this GPU cannot share mapped pages between processes; create the tensor inside"
        " `with torch_pool.plain_memory():`");
  } else if (std::ranges::count(pages_.table.homes_in(share.memory), Place::host, &Home::place) >
             0) {
    throw Error(
        "cannot share a tensor that has spilled or is offloaded; call torch_pool.unspill() first");
  }
  BlockNotes& notes = notes_of(*block);
  if (notes.share == 0) notes.share = ++shares_;
  notes.opened = 0;
  share.serial = notes.share;
  return share;
}

ExportedPages Exports::pages(Address block, std::uint64_t serial, Bytes offset, std::size_t count,
                             const std::function<bool(std::size_t)>& chosen) {
  std::vector<Range> homes;
  Arena::Lock lock = arena_.lock();
  Block& shared = shared_block(block, serial);
  ++notes_of(shared).opened;
  const Range memory = pages_under(shared);
  for (; offset < memory.size && homes.size() < count; offset = homes.back().end() - memory.start) {
    homes.push_back(pages_.table.home_at(memory.start + offset).range);
  }
  lock.unlock();
  ExportedPages exported;
  for (const Range& home : homes) {
    exported.pages.push_back({pages_.mapper.name_page_at(home.start), home});
    if (chosen(exported.pages.size() - 1)) {
      exported.descriptors.push_back(pages_.mapper.export_page_at(home.start));
    }
  }
  // Had it been freed meanwhile, those might have been another block's pages.
  lock.lock();
  std::ignore = shared_block(block, serial);
  return exported;
}

void Exports::end_unused_shares(Tag tag) {
  std::map<Address, std::pair<std::uint64_t, std::uint64_t>> shares;  // Serial, and times opened.
  std::vector<PageName> names;
  std::vector<Address> homes;
  Arena::Lock lock = arena_.lock();
  arena_.live().for_each([&](Address start, const Block& block) {
    if (!is_shared(block) || find_notes(block)->opened == 0) return;
    if (tag != nullptr && area_of(block).space.tag != tag) return;
    shares[start] = {find_notes(block)->share, find_notes(block)->opened};
    for (const Home& home : pages_.table.homes_in(pages_under(block)))
      homes.push_back(home.range.start);
  });
  lock.unlock();
  try {
    for (const Address home : homes) names.push_back(pages_.mapper.name_page_at(home));
  } catch (const Error&) {
    return;  // Another thread has freed one of them.
  }
  if (names.empty() || pages_.supply.holders_may_use(names)) return;
  lock.lock();
  for (const auto& [start, state] : shares) {
    // It may have been shared or opened again since the receivers were asked.
    Block* block = arena_.live().find(start);
    if (block == nullptr || !is_shared(*block)) continue;
    BlockNotes& notes = notes_of(*block);
    if (state == std::pair{notes.share, notes.opened}) notes.share = 0;
  }
}

Range Exports::pages_under(const Block& block) const {
  const Address start = pages_.table.home_at(block.address).range.start;
  return {start, pages_.table.home_at(block.address + (block.size - 1)).range.end() - start};
}

Block& Exports::shared_block(Address address, std::uint64_t serial) const {
  Block* block = arena_.live().find(address);
  if (block == nullptr || !is_shared(*block) || find_notes(*block)->share != serial ||
      area_of(*block).backing != Backing::paged) {
    throw Error("the sending process has freed the tensor");
  }
  return *block;
}

}  // namespace torch_pool
