#include "growth/transaction.h"

namespace torch_pool {
namespace {

/// Small enough that copies into the first pages overlap the calls that make the later ones.
constexpr Bytes kBatchSize = 64 * kMiB;

}  // namespace

Transaction::Transaction(const ArenaLock& lock, SharedArena& arena, PageStore& pages,
                         BackingPlan plan)
    : arena_(arena),
      pages_(pages),
      ticket_(arena.transit()),
      plan_(std::move(plan)),
      on_device_(pages.grants.coming(plan_.created)),
      on_host_(pages.grants.coming(plan_.created_on_host, Place::host)) {
  placed_.reserve(plan_.placements.size());
  for (const Placement& placement : plan_.placements) {
    placed_.push_back(placement.from ? &lock->table().page_at(*placement.from) : nullptr);
  }
  for (Donation& donation : plan_.donations) {
    donation.block = &donation.block->heap->withdraw(*donation.block, donation.pages);
  }
  if (plan_.first != nullptr) run_ = plan_.first->heap->withdraw_run(*plan_.first, plan_.end);
}

// The new mappings of pages that were to move stay behind as stale ones, so undoing needs no call
// that could fail in its turn.
// NOLINTNEXTLINE(bugprone-exception-escape): only if the host has no memory left.
Transaction::~Transaction() {
  if (committed_) return;
  PageSupply::Batch unused;
  {
    const ArenaLock lock = arena_.lock();
    for (const Donation& donation : plan_.donations) donation.block->heap->restore(*donation.block);
    for (Block* block : run_) block->heap->restore(*block);
    pages_.supply.retire(fresh_.take({Address{}, kUnlimited}), unused);
  }
  if (!unused.empty()) pages_.supply.release(std::move(unused));
}

bool Transaction::place(const std::function<void(Range)>& on_placed) {
  const std::span placements(plan_.placements);
  for (std::size_t first = 0, end = 0; first < placements.size(); first = end) {
    for (Bytes size = 0; end < placements.size() && (!on_placed || size < kBatchSize); ++end) {
      size += placements[end].to.size;
    }
    if (!place_batch(first, end)) return false;
    if (!on_placed) continue;
    for (const Range& range : stretches_of(placements.subspan(first, end - first)))
      on_placed(range);
  }
  return true;
}

bool Transaction::place_batch(std::size_t first, std::size_t end) {
  const std::span placements(plan_.placements);
  const Bytes total = plan_.moved + plan_.created + plan_.created_on_host;
  // The pages of a resume or an unspill have to be mapped anyway.
  const Bytes moved = plan_.first != nullptr ? plan_.moved : 0;
  const ActivityLog::Timer timer(pages_.activity,
                                 static_cast<double>(moved) / static_cast<double>(total));
  try {
    for (std::size_t at = first; at < end; ++at) {
      if (placed_[at] != nullptr) continue;
      std::unique_ptr<Page> page =
          pages_.supply.create(placements[at].to.size, placements[at].place);
      if (!page) return false;
      placed_[at] = page.get();
      fresh_.put(placements[at].to.start, std::move(page));
    }
    std::vector<Mapper::Mapping> wanted;
    wanted.reserve(end - first);
    for (std::size_t at = first; at < end; ++at)
      wanted.push_back({placements[at].to.start, placed_[at]});
    pages_.mapper.map(wanted);
  } catch (const DriverError& error) {
    // Mapping needs device memory too, for page tables.
    if (error.cause() == DriverError::Cause::out_of_memory) return false;
    throw;
  }
  return true;
}

Loan& Transaction::commit_loan(const ArenaLock& lock, Point point, Stream stream) {
  std::vector<Loan::Extent> extents;
  extents.reserve(plan_.donations.size());
  for (const auto& [block, pages, place] : plan_.donations)
    extents.push_back({&area_of(*block), pages, block});
  Loan& loan = lock->loans().add(point, *plan_.first, plan_.loan, std::move(extents), stream);
  committed_ = true;
  return loan;
}

Epoch Transaction::commit(const ArenaLock& lock, const Origin* origin) {
  committed_ = true;
  on_device_ = {};
  on_host_ = {};
  for (const auto& [to, from, place, area, donor] : plan_.placements) {
    from ? lock->move_page(*donor, *from, *area, to.start)
         : lock->add_page(*area, fresh_, to.start);
  }
  Epoch epoch = 0;
  for (const auto& [block, pages, place] : plan_.donations) {
    epoch = std::max(epoch, block->epoch);
    lock->log(Action::unmap, pages, area_of(*block), {stream_of(*block), origin});
    block->heap->hollow(*block);
  }
  return epoch;
}

}  // namespace torch_pool
