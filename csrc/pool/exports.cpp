#include "pool/exports.h"

namespace torch_pool {
namespace {

Range pages_under(const PageTable& table, const Block& block) {
  const Address start = table.home_at(block.address).range.start;
  return {start, table.home_at(block.address + (block.size - 1)).range.end() - start};
}

}  // namespace

std::optional<Share> Exports::share(Address address) {
  ArenaLock lock = arena_.lock();
  Block* block = arena_.unchanging_block_around(lock, address);
  if (block == nullptr) return std::nullopt;
  if (area_of(*block).is_absent()) throw PauseError("cannot share a tensor that is paused");
  if (Loan* loan = loan_of(*block)) lock->loans().make_permanent(*loan);
  const bool is_plain = area_of(*block).backing == Backing::plain;
  Share share{0,
              block->range(),
              is_plain ? backed_stretch_around(*block) : pages_under(lock->table(), *block),
              {},
              {}};
  if (is_plain) {
    lock.unlock();
    share.segment_token = segments_.export_segment(share.memory.start);
    lock.lock();
    block = lock->live().find(share.block.start);
    if (block == nullptr) return std::nullopt;
  } else if (!pages_.driver.traits().can_export_pages) {
    throw Error(
        "this GPU cannot share mapped pages between processes; create the tensor inside"
        " `with torch_pool.plain_memory():`");
  }
  BlockNotes& notes = notes_of(*block);
  if (notes.share == 0) notes.share = ++shares_;
  notes.sent_at = std::chrono::steady_clock::now();
  share.serial = notes.share;
  if (is_plain) return share;
  const auto homes = lock->table().homes_in(share.memory);
  lock.unlock();
  for (const Home& home : homes) {
    share.pages.push_back({pages_.mapper.name_page_at(home.range.start), home.range});
  }
  return share;
}

std::vector<Range> Exports::shared_blocks() {
  std::vector<Range> blocks;
  arena_.lock()->live().for_each([&](Address start, const Block& block) {
    if (is_shared(block)) blocks.push_back({start, block.requested});
  });
  return blocks;
}

void Exports::end_unused_shares(Tag tag) {
  std::vector<SentShare> shares;
  ArenaLock lock = arena_.lock();
  lock->live().for_each([&](Address start, const Block& block) {
    if (!is_shared(block) || (tag != nullptr && area_of(block).space.tag != tag)) return;
    shares.push_back({start, find_notes(block)->share, find_notes(block)->sent_at});
  });
  const std::shared_ptr<Receivers> receivers = receivers_(lock);
  lock.unlock();
  if (shares.empty() || !receivers) return;
  shares = receivers->done_with(shares);
  lock.lock();
  for (const SentShare& done : shares) {
    // It may have been freed or sent again since the receivers were asked.
    Block* block = lock->live().find(done.block);
    if (block == nullptr || !is_shared(*block)) continue;
    BlockNotes& notes = notes_of(*block);
    if (notes.share == done.serial && notes.sent_at == done.sent_at) notes.share = 0;
  }
}

void Exports::set_receivers(const std::shared_ptr<Receivers>& receivers) {
  pages_.supply.set_holders(receivers);
  std::shared_ptr<Receivers> earlier;  // It is destroyed without the lock.
  const ArenaLock lock = arena_.lock();
  earlier = std::exchange(receivers_(lock), receivers);
}

}  // namespace torch_pool
