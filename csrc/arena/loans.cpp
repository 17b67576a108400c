#include "arena/loans.h"

#include "arena/block_notes.h"

namespace torch_pool {
namespace {

/// What is remembered stays within these: a number of loans, and a multiple of the bytes held. A
/// loop that borrows more finds none of its loans again. Training on 4-bit weights can borrow 12
/// times their size, since it unpacks each of them three times in a step.
constexpr std::size_t kMostLoans = 4096;
constexpr Bytes kLoanedPerHeld = 16;

}  // namespace

Loan& Loans::add(Point point, Block& run, Bytes size, std::vector<Loan::Extent> extents,
                 Stream stream) {
  make_room_for(run.size);
  Loan& loan =
      loans_.emplace(point, Loan{point, &run, nullptr, run.size, std::move(extents), table_.now()})
          ->second;
  bytes_ += loan.size;
  if (run.size > size) loan.tail = &run.heap->split_withdrawn(run, size);
  lend(loan, stream);
  return loan;
}

Loan* Loans::take(Point point, Bytes size, Stream stream) {
  for (auto [at, end] = loans_.equal_range(point); at != end;) {
    Loan& loan = at->second;
    const State state = loan.head->size == size ? state_of(loan, stream) : State::busy;
    if (state != State::idle) {
      at = state == State::outdated ? forget(at) : std::next(at);
      continue;
    }
    for (Loan::Extent& extent : loan.extents) {
      extent.lent = &extent.area->withdraw(*lender_of(extent, stream), extent.pages);
    }
    lend(loan, stream);
    return &loan;
  }
  return nullptr;
}

Loans::State Loans::state_of(Loan& loan, Stream stream) const {
  const auto is_idle = [&](const Loan::Extent& extent) {
    return lender_of(extent, stream) != nullptr;
  };
  if (loan.is_out()) return State::busy;
  const auto is_unchanged = [&](const Loan::Extent& extent) {
    return table_.is_unchanged_since(loan.checked, extent.pages);
  };
  if (!std::ranges::all_of(loan.extents, is_unchanged)) return State::outdated;
  loan.checked = table_.now();
  return std::ranges::all_of(loan.extents, is_idle) ? State::idle : State::busy;
}

/// The free block around an extent, if `stream` may use it at once.
Block* Loans::lender_of(const Loan::Extent& extent, Stream stream) const {
  Block* block = extent.area->free_block_around(extent.pages);
  const bool may_use =
      block != nullptr && (stream_of(*block) == stream || block->epoch <= timeline_.passed());
  return may_use ? block : nullptr;
}

void Loans::lend(Loan& loan, Stream stream) {
  Area& area = area_of(*loan.head);
  for (const Loan::Extent& extent : loan.extents) {
    extent.area->set_aside(*extent.lent);
    count_move(*extent.area, area, extent.pages.size);
  }
  area.revive(*loan.head, BlockState::live, stream);
  if (loan.tail != nullptr) area.revive(*loan.tail, BlockState::withdrawn_free, stream);
  notes_of(*loan.head).loan = &loan;
  loan.last_taken = ++taken_;
}

void Loans::give_back(Loan& loan) {
  Block& head = *loan.head;
  Area& area = area_of(head);
  for (Loan::Extent& extent : loan.extents) {
    Block& lent = *std::exchange(extent.lent, nullptr);
    lent.epoch = head.epoch;
    extent.area->reassign(lent, stream_of(head));
    extent.area->give_back(lent);
    count_move(area, *extent.area, extent.pages.size);
  }
  area.set_aside(head);
  if (loan.tail != nullptr) area.set_aside(*loan.tail);
}

/// All of these areas share one footprint, so only the statistics by size class can change.
void Loans::count_move(const Area& from, const Area& to, Bytes size) {
  if (from.size_class != to.size_class)
    ledger_.count_reclassed(from.size_class, to.size_class, size);
}

void Loans::make_permanent(Loan& loan) {
  Address to = loan.head->address;
  // Work that was queued before the loan was taken may still use the lenders' addresses.
  const Epoch epoch = timeline_.now();
  for (const Loan::Extent& extent : loan.extents) {
    for (const Home& home : table_.homes_in(extent.pages)) {
      table_.move_in(table_, home.range.start, std::exchange(to, to + home.range.size));
    }
    extent.lent->epoch = epoch;
    extent.area->hollow(*extent.lent);
  }
  notes_of(*loan.head).loan = nullptr;
  if (loan.tail != nullptr) {
    loan.tail->epoch = epoch;
    loan.tail->heap->restore(*loan.tail);
  }
  bytes_ -= loan.size;
  const auto [first, end] = loans_.equal_range(loan.point);
  loans_.erase(std::find_if(first, end, [&](const auto& entry) { return &entry.second == &loan; }));
}

void Loans::make_all_permanent() {
  forget_idle();
  while (!loans_.empty()) make_permanent(loans_.begin()->second);
}

void Loans::forget_idle() {
  for (auto at = loans_.begin(); at != loans_.end();)
    at = at->second.is_out() ? std::next(at) : forget(at);
}

/// Forgets the half of the loans that were taken longest ago, if there would be too many.
void Loans::make_room_for(Bytes size) {
  if (loans_.size() < kMostLoans && bytes_ + size <= kLoanedPerHeld * ledger_.held()) return;
  std::vector<std::uint64_t> times;
  for (const auto& [point, loan] : loans_) {
    if (!loan.is_out()) times.push_back(loan.last_taken);
  }
  if (times.empty()) return;
  std::ranges::sort(times);
  const std::uint64_t middle = times[times.size() / 2];
  for (auto at = loans_.begin(); at != loans_.end();) {
    at = at->second.is_out() || at->second.last_taken > middle ? std::next(at) : forget(at);
  }
}

Loans::Table::iterator Loans::forget(Table::iterator loan) {
  Block& head = *loan->second.head;
  head.heap->hollow(head);
  if (Block* tail = loan->second.tail) {
    tail->epoch = head.epoch;
    tail->heap->hollow(*tail);
  }
  bytes_ -= loan->second.size;
  return loans_.erase(loan);
}

}  // namespace torch_pool
