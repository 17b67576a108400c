#include "features/exports.h"

namespace torch_pool {

std::optional<Share> Exports::share(Address address) {
  Arena::Lock lock = arena_.lock();
  Block* block = settled_block_around(lock, address);
  if (block == nullptr) return std::nullopt;
  if (area_of(*block).is_absent()) throw PauseError("cannot share a tensor that is paused");
  if (Loan* loan = loan_of(*block)) arena_.loans().settle(*loan, pages_.table);
  const bool is_plain = area_of(*block).backing == Backing::plain;
  Share share{
      0, block->range(), is_plain ? backed_stretch_around(*block) : pages_under(*block), {}, {}};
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
  notes.sent_at = std::chrono::steady_clock::now();
  share.serial = notes.share;
  if (is_plain) return share;
  const auto homes = pages_.table.homes_in(share.memory);
  lock.unlock();
  for (const Home& home : homes) {
    share.pages.push_back({pages_.mapper.name_page_at(home.range.start), home.range});
  }
  return share;
}

Block* Exports::settled_block_around(Arena::Lock& lock, Address address) {
  Block* block = arena_.live_block_around(address);
  if (block == nullptr || !area_of(*block).is_absent()) return block;
  const std::shared_ptr<Space> space = area_of(*block).space.shared_from_this();
  lock.unlock();
  lock = arena_.lock_settled(*space);
  return arena_.live_block_around(address);
}

void Exports::end_unused_shares(Tag tag) {
  std::vector<SentShare> shares;
  Arena::Lock lock = arena_.lock();
  arena_.live().for_each([&](Address start, const Block& block) {
    if (!is_shared(block) || (tag != nullptr && area_of(block).space.tag != tag)) return;
    shares.push_back({start, find_notes(block)->share, find_notes(block)->sent_at});
  });
  const std::shared_ptr<Receivers> receivers = receivers_;
  lock.unlock();
  if (shares.empty() || !receivers) return;
  shares = receivers->done_with(shares);
  lock.lock();
  for (const SentShare& done : shares) {
    // It may have been freed or sent again since the receivers were asked.
    Block* block = arena_.live().find(done.block);
    if (block == nullptr || !is_shared(*block)) continue;
    BlockNotes& notes = notes_of(*block);
    if (notes.share == done.serial && notes.sent_at == done.sent_at) notes.share = 0;
  }
}

void Exports::set_receivers(const std::shared_ptr<Receivers>& receivers) {
  pages_.supply.set_holders(receivers);
  std::shared_ptr<Receivers> earlier;  // It is destroyed without the lock.
  const Arena::Lock lock = arena_.lock();
  earlier = std::exchange(receivers_, receivers);
}

Range Exports::pages_under(const Block& block) const {
  const Address start = pages_.table.home_at(block.address).range.start;
  return {start, pages_.table.home_at(block.address + (block.size - 1)).range.end() - start};
}

}  // namespace torch_pool
