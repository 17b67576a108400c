// Letting other devices and other processes reach a pool's memory.

#include "pool/pool.h"

namespace torch_pool {

void Pool::grant_to(const Pool& peer) {
  const Lock lock(mutex_);
  const int device = peer.traits_.ordinal;
  if (std::ranges::count(pages_.devices(), device) > 0) return;
  for (const auto& [start, size] : guests_) driver_->grant_access({start, size}, {&device, 1});
  pages_.grant_to(device);
  timeline_.add_peer({peer.driver_, peer.gate_});
}

// The sender keeps a shared block live until every receiver is done, and live pages never move.
std::optional<Share> Pool::share(Address address) {
  const Lock lock(mutex_);
  Block* block = live_block_around(address);
  if (block == nullptr) return std::nullopt;
  if (area_of(*block).is_absent()) throw PauseError("cannot share a tensor that is paused");
  Share share{0, block->range(), {}, {}};
  if (area_of(*block).backing == Backing::plain) {
    share.memory = backed_stretch_around(*block);
    share.segment_token = driver_->export_segment(share.memory.start);
  } else {
    if (!traits_.can_export_pages) {
      throw Error(
          "this GPU cannot share mapped pages between processes; create the tensor inside"
          " `with torch_pool.plain_memory():`");
    }
    const Address start = pages_.home_at(block->address).range.start;
    share.memory = {start, pages_.home_at(block->address + (block->size - 1)).range.end() - start};
    if (std::ranges::count(pages_.homes_in(share.memory), Place::host, &Home::place) > 0) {
      throw Error("cannot share a tensor that has spilled; call torch_pool.unspill() first");
    }
  }
  BlockNotes& notes = notes_of(*block);
  if (notes.share == 0) notes.share = ++shares_;
  share.serial = notes.share;
  return share;
}

std::vector<ExportedPage> Pool::export_pages(Address block, std::uint64_t serial, Bytes offset,
                                             std::size_t count) {
  const Lock lock(mutex_);
  const Block* shared = live_.find(block);
  if (shared == nullptr || !shared->attachment || serial == 0 ||
      find_notes(*shared)->share != serial || area_of(*shared).backing != Backing::paged) {
    throw Error("the sending process has freed the tensor");
  }
  const Address start = pages_.home_at(block).range.start;
  std::vector<ExportedPage> pages;
  while (offset < shared->end() - start && pages.size() < count) {
    const Range home = pages_.home_at(start + offset).range;
    pages.push_back({home.size, driver_->export_page(pages_.handle_at(home.start))});
    offset = home.end() - start;
  }
  return pages;
}

void Pool::add_guest(Range range) {
  const Lock lock(mutex_);
  driver_->grant_access(range, pages_.devices());
  guests_.emplace(range.start, range.size);
}

void Pool::remove_guest(Range range) {
  Lock lock(mutex_);
  guests_.erase(range.start);
  lock.unlock();
  if (!synchronize()) throw DriverError("cannot wait for the device during a graph capture");
}

}  // namespace torch_pool
