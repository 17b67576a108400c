#pragma once

#include "arena/block_notes.h"
#include "arena/demoted_pages.h"
#include "arena/loans.h"
#include "arena/request.h"
#include "arena/routes.h"
#include "arena/spaces.h"
#include "base/address_table.h"
#include "ledger/ledger.h"
#include "order/stream_order.h"
#include "pages/budget.h"
#include "pages/page_table.h"

namespace torch_pool {

/// A pool's blocks, its pages, and the accounts of both. It makes no driver call, and is reached
/// only through `ArenaLock`.
///
/// The steps of a hit are defined in this header, so that the compiler can flatten them into one
/// function. Whatever they call off that path is marked `noinline`.
class Arena {
 public:
  Arena(const DeviceTraits& traits, StreamOrder& order, const Grants& grants)
      : timeline_(order.timeline),
        routes_(order.captures),
        budget_(traits, ledger_.stats(), grants),
        loans_(ledger_, table_, order.timeline) {}

  [[nodiscard]] Ledger& ledger() { return ledger_; }
  [[nodiscard]] Budget& budget() { return budget_; }
  [[nodiscard]] const PageTable& table() const { return table_; }
  [[nodiscard]] Spaces& spaces() { return spaces_; }
  [[nodiscard]] Loans& loans() { return loans_; }
  [[nodiscard]] DemotedPages& demoted() { return demoted_; }
  [[nodiscard]] Routes& routes() { return routes_; }
  [[nodiscard]] const AddressTable<Block>& live() const { return live_; }

  /// Whether requests get pages. If not, they get plain segments.
  [[nodiscard]] bool is_paging() const { return paging_; }
  [[nodiscard]] bool paging_is_broken() const { return paging_broken_; }
  void allow_paging(bool allowed) { paging_ = allowed && !paging_broken_; }
  /// For good. False if it was broken already.
  bool break_paging();

  /// The area that serves a request, or null if its space has yet to be made.
  [[nodiscard]] Area* find_area(const Request& request) {
    Space* space = &spaces_.main();
    if (request.region == nullptr && request.plain_for == PlainFor::nothing && routes_.empty())
        [[likely]] {
      return &space->area(paging_ ? request.backing : Backing::plain, size_class_of(request.size));
    }
    space = find_space(request);
    return space != nullptr ? &area_in(*space, request) : nullptr;
  }
  [[nodiscard, gnu::noinline]] Space* find_space(const Request& request, bool make = false);
  [[nodiscard, gnu::noinline]] Area& area_in(Space& space, const Request& request) const;

  /// Hands out the first `size` bytes of a free block.
  Receipt take(Block& block, Bytes size, const Request& request) {
    Area& area = area_of(block);
    area.take(block, area.space.whole_segments ? block.size : size);
    return hand_out(block, request.size, request.caller.origin);
  }

  /// Hands out a block that its heap has just made live.
  Receipt hand_out(Block& block, Bytes requested, const Origin* origin) {
    const Area& area = area_of(block);
    block.requested = requested;
    live_.insert(block.address, block);
    area.footprint.used += block.size;
    area.footprint.peak_used = std::max(area.footprint.peak_used, area.footprint.used);
    ledger_.count_allocated(block, area.size_class);
    if (ledger_.history().is_active()) [[unlikely]] {
      log_allocation(block, origin);
    }
    return receipt(block.range());
  }

  /// Hands out the head of a loan that was just taken.
  Receipt hand_out(const Loan& loan, const Request& request);

  /// Removes a live block from the table, for `retire`. Null if there is none at `address`.
  [[nodiscard]] Block* extract(Address address) { return live_.extract(address); }

  /// Frees a block. Returns the free block that it has merged into, or else the block itself. If
  /// that is pending, the caller must add it to the pending frees.
  Block& retire(Block& block, const Origin* origin) {
    ledger_.count_freed(block, area_of(block).size_class);
    block.epoch = timeline_.now();
    if (block.attachment || ledger_.history().is_active()) [[unlikely]] {
      return retire_with_notes(block, origin);
    }
    return make_free(block);
  }
  void finish_pending(Block& block);

  [[nodiscard]] Receipt receipt(Range block) const {
    return {block, ledger_.live(), ledger_.held()};
  }

  /// Notes that another stream uses a live block.
  void note_use(Block& block, const Use& use);
  [[nodiscard]] Block* live_block_around(Address address) const;
  /// See `FollowedBlocks`.
  void follow(Block& block, std::uint64_t ticket);
  [[nodiscard]] std::vector<std::uint64_t> take_freed();
  /// Of tensors that offloading has moved out of the pool.
  [[nodiscard]] Bytes away_bytes() const { return away_bytes_; }
  void set_away_bytes(Bytes size) { away_bytes_ = size; }

  // Memory comes and goes through these alone, and they keep all the accounts: the page table, the
  // area's footprint, the statistics and the headroom that is owed.

  /// Takes the page that `source` has at `home`. It allocates nothing.
  void add_page(const Area& area, PageTable& source, Address home);
  void move_page(const Area& from_area, Address from, const Area& to_area, Address to);
  [[nodiscard]] Pages remove_pages(const Area& area, Range range);
  /// Counts addresses as backed whose pages were removed by a pause, or stops counting them.
  void add_paused(const Area& area, Bytes size);
  void remove_paused(const Area& area, Bytes size);
  /// The segment becomes one free block. `serial` is zero unless it was in the pool before.
  Block& add_segment(Area& area, Range range, const Caller& caller, std::int32_t serial = 0);
  /// Returns the serial number of the segment, which is one free block.
  std::int32_t remove_segment(Block& whole, const Origin* origin);

  /// The bytes held that count towards a reservation: those that ordinary tensors can come to use.
  [[nodiscard]] Bytes reservable_bytes() const;

  void log(Action action, const Block& block, const Origin* origin);
  void log(Action action, Range range, const Area& area, const Caller& caller);

 private:
  Block& make_free(Block& block) {
    count_reusable(block);
    return block.heap->give_back(block);
  }

  void count_reusable(const Block& block) {
    const Area& area = area_of(block);
    area.footprint.used -= block.size;
    ledger_.count_reusable(block, area.size_class);
  }

  void add_held(const Area& area, Bytes size, Place place = Place::device);
  void remove_held(const Area& area, Bytes size, Place place = Place::device);
  Block& make_free_with_notes(Block& block, const Origin* origin);
  [[gnu::noinline]] void log_allocation(Block& block, const Origin* origin);
  [[gnu::noinline]] Block& retire_with_notes(Block& block, const Origin* origin);

  bool paging_ = false;
  bool paging_broken_ = false;
  const Timeline& timeline_;
  AddressTable<Block> live_;
  Routes routes_;
  Spaces spaces_;
  Ledger ledger_;
  Budget budget_;
  PageTable table_;
  Loans loans_;
  DemotedPages demoted_;
  std::vector<std::uint64_t> freed_tickets_;
  Bytes away_bytes_ = 0;
  Bytes plain_held_ = 0;
  std::uint64_t segments_made_ = 0;
};

/// False for a live block that surely has no host pages.
[[nodiscard]] inline bool may_be_on_host(const Block& block) {
  return (block.attachment && find_notes(block)->is_demoted) ||
         area_of(block).space.role == Role::spill;
}

/// How an error names a region or, with no tag, the whole pool.
[[nodiscard]] std::string subject_of(Tag tag);

/// The free bytes of an area that make up whole pages or whole segments.
[[nodiscard]] Bytes idle_bytes(const Area& area, const PageTable& pages);

}  // namespace torch_pool
