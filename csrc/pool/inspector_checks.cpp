// The pool's invariants.

#include "pool/inspector.h"

namespace torch_pool {

void Inspector::check_invariants() {
  const ArenaLock lock = arena_.lock();
  check_blocks(lock);
  check_pages(lock);
  TP_CHECK(lock->paging_is_broken() || lock->reservable_bytes() >= lock->budget().floor(),
           "reserved pages were released");
}

void Inspector::check_blocks(const ArenaLock& lock) const {
  std::map<BlockState, Bytes> bytes;
  std::size_t live_blocks = 0;
  Bytes requested = 0;
  Bytes backed = 0;
  Bytes addresses = 0;
  for (const Space& space : lock->spaces().all()) {
    std::map<const Footprint*, Footprint> recount;
    for (const Area* area : space.areas()) {
      area->check_invariants();
      Footprint& footprint = recount[&area->footprint];
      area->for_each_block([&](const Block& block) {
        const bool is_live = block.state == BlockState::live;
        TP_CHECK((lock->live().find(block.address) == &block) == is_live,
                 "the address table is wrong");
        TP_CHECK(block.is_used() || !block.attachment, "an unused block has notes");
        bytes[block.state] += block.size;
        live_blocks += is_live ? 1 : 0;
        requested += block.is_used() ? block.requested : 0;
        footprint.used += block.is_used() ? block.size : 0;
        footprint.held += block.is_backed() ? block.size : 0;
        addresses += area->backing == Backing::paged ? block.size : 0;
      });
    }
    for (const auto& [kept, counted] : recount) {
      TP_CHECK(kept->used == counted.used && kept->held == counted.held, "a footprint drifted");
      backed += counted.held;
    }
  }
  const Stats& stats = lock->ledger().stats();
  const Bytes live = bytes[BlockState::live];
  const Bytes pending = bytes[BlockState::pending];
  TP_CHECK(live_blocks == lock->live().size() && live_blocks == stats.live_blocks.all.current,
           "live blocks drifted");
  TP_CHECK(live == stats.live_bytes.all.current, "live bytes drifted");
  // Another thread may be recording the events of a block that it has just freed.
  TP_CHECK(pending == stats.pending_bytes.current && pending >= order_.pending.recount(),
           "pending bytes drifted");
  TP_CHECK(live + pending == stats.active_bytes.all.current, "active bytes drifted");
  TP_CHECK(requested == stats.requested_bytes.all.current, "requested bytes drifted");
  TP_CHECK(backed == lock->ledger().backed(), "held bytes drifted");
  TP_CHECK(addresses == lock->budget().addresses(), "reserved addresses drifted");
  Bytes set_apart = lock->demoted().unused_bytes();
  lock->loans().for_each_out([&](const Loan& loan) { set_apart += loan.size - loan.head->size; });
  TP_CHECK(!arena_.transit().is_idle() ||
               bytes[BlockState::withdrawn_free] + bytes[BlockState::withdrawn_hole] == set_apart,
           "a block was withdrawn and never put back");
}

void Inspector::check_pages(const ArenaLock& lock) const {
  std::vector<Range> present;
  Bytes paused = 0;
  // The pages of a loan keep their homes with the lenders.
  AbsentPages loaned;
  lock->loans().for_each_out([&](const Loan& loan) {
    loaned.emplace(loan.head->address, AbsentPage{loan.size});
    for (const Loan::Extent& extent : loan.extents) {
      TP_CHECK(extent.lent->state == BlockState::aside, "a page is in use at two addresses");
      present.push_back(extent.pages);
    }
  });
  for (const Space& space : lock->spaces().all()) {
    const bool has_loans = space.is_main() && !loaned.empty();
    const AbsentPages& absent = has_loans ? loaned : pause_.absent_pages(lock, space);
    for (const Area* area : space.areas(Backing::paged)) {
      for (Range rest : area->backed_stretches()) {
        for (auto page = absent.lower_bound(rest.start);
             page != absent.end() && page->first < rest.end(); ++page) {
          if (page->first > rest.start) present.push_back({rest.start, page->first - rest.start});
          const Address end = page->first + page->second.size;
          rest = {end, rest.end() - end};
          paused += has_loans ? 0 : page->second.size;
        }
        if (rest.size > 0) present.push_back(rest);
      }
    }
  }
  lock->table().check_invariants(present, lock->ledger().on_host());
  for (const Area* area : lock->spaces().main().areas(Backing::paged)) {
    for (const Block* block : area->free_blocks()) {
      TP_CHECK(area->is_absent() || lock->table().home_at(block->address).place == Place::device,
               "a hit could land on a host page");
    }
  }
  TP_CHECK(paused == lock->ledger().stats().paused_bytes.current, "paused bytes drifted");
  if (!arena_.transit().is_idle()) return;
  for (const Range& range : present) {
    for (const Home& home : lock->table().homes_in(range)) {
      TP_CHECK(pages_.mapper.page_at(home.range.start) == &lock->table().page_at(home.range.start),
               "a home leads to another page than its own");
    }
  }
}

}  // namespace torch_pool
