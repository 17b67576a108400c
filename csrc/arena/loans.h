#pragma once

#include <unordered_map>
#include <vector>

#include "arena/space.h"
#include "ledger/ledger.h"
#include "order/timeline.h"
#include "pages/page_table.h"

namespace torch_pool {

/// Names a place in a program's loop: the size of a request, and the bytes in use when it is made.
enum class Point : std::uint64_t {};

/// A block whose pages are borrowed from other blocks' addresses, and go back there when it is
/// freed.
struct Loan {
  /// Idle pages in a row, and the heap that lends them.
  struct Extent {
    Area* area = nullptr;
    Range pages;
    Block* lent = nullptr;  ///< Null unless the loan is out.
  };

  Point point{};
  Block* head = nullptr;  ///< What the request gets.
  Block* tail = nullptr;  ///< The rest of the last page, if there is any.
  Bytes size = 0;         ///< Of both.
  std::vector<Extent> extents;
  PageTable::Stamp checked{};  ///< The pages were in their places then.
  std::uint64_t last_taken = 0;

  [[nodiscard]] bool is_out() const { return head->is_backed(); }
};

/// Makes a move that a loop repeats cost nothing after the first time. It makes no driver call.
///
/// Note [Loans]. An ordinary move is for good, so it changes where every later request goes, and a
/// loop may never see the same layout twice. A loan leaves the layout alone: its pages return when
/// its block is freed, and its own addresses stay mapped to them. The next step finds the same
/// pages idle at the same point, and takes the loan again with no driver call. While it is out, the
/// lenders' addresses are in no index, so no page is ever live at two addresses.
class Loans {
 public:
  Loans(Ledger& ledger, PageTable& table, const Timeline& timeline)
      : ledger_(ledger), table_(table), timeline_(timeline) {}

  [[nodiscard]] bool empty() const { return loans_.empty(); }
  /// Of all that are remembered, out or not.
  [[nodiscard]] Bytes bytes() const { return bytes_; }

  /// Remembers a loan whose pages have just been mapped under `run`, and takes it. `run` and the
  /// blocks of `extents` are withdrawn.
  Loan& add(Point point, Block& run, Bytes size, std::vector<Loan::Extent> extents, Stream stream);
  /// Takes a loan of `size` from that point whose pages are all idle for `stream`. Null if there is
  /// none. Its head is then live, and has yet to be handed out.
  [[nodiscard]] Loan* take(Point point, Bytes size, Stream stream);
  /// Call in place of freeing its head.
  void give_back(Loan& loan);

  /// Makes a loan that is out an ordinary block, whose pages stay with it.
  void make_permanent(Loan& loan);
  void make_all_permanent();
  /// Forgets the loans that are not out. Their addresses become holes with stale mappings.
  void forget_idle();

  template <typename Visit>
  void for_each_out(const Visit& visit) const {
    for (const auto& [point, loan] : loans_) {
      if (loan.is_out()) visit(loan);
    }
  }

 private:
  using Table = std::unordered_multimap<Point, Loan>;
  enum class State : std::uint8_t { idle, busy, outdated };

  [[nodiscard]] State state_of(Loan& loan, Stream stream) const;
  [[nodiscard]] Block* lender_of(const Loan::Extent& extent, Stream stream) const;
  void lend(Loan& loan, Stream stream);
  void count_move(const Area& from, const Area& to, Bytes size);
  void make_room_for(Bytes size);
  Table::iterator forget(Table::iterator loan);

  Ledger& ledger_;
  PageTable& table_;
  const Timeline& timeline_;
  Table loans_;
  Bytes bytes_ = 0;
  std::uint64_t taken_ = 0;
};

}  // namespace torch_pool
