#include "arena/arena.h"

namespace torch_pool {

std::string subject_of(Tag tag) { return tag != nullptr ? "region '" + *tag + "'" : "the pool"; }

Bytes idle_bytes(const Area& area, const PageTable& pages) {
  Bytes total = 0;
  for (const Block* block : area.free_blocks(2 * kMiB)) {
    if (area.backing == Backing::paged) {
      total += pages.whole_pages_in(block->range()).size;
    } else if (block->fills_its_range()) {
      total += block->size;
    }
  }
  return total;
}

bool Arena::break_paging() {
  paging_ = false;
  return !std::exchange(paging_broken_, true);
}

Space* Arena::find_space(const Request& request, bool make) {
  if (Space* routed = routes_.find(request.caller.stream)) {
    if (!request.process_wide || routed->tag == nullptr) return routed;
    return make ? &spaces_.process_pool() : spaces_.find(kProcessPool);
  }
  if (request.region == nullptr || request.process_wide) return &spaces_.main();
  return make ? &spaces_.region(request.region) : spaces_.find_region(request.region);
}

Area& Arena::area_in(Space& space, const Request& request) const {
  const PlainFor least = space.is_eager() ? PlainFor::all_but_regions : PlainFor::private_pools;
  const bool plain = !paging_ || space.source || space.whole_segments ||
                     (space.tag == nullptr && request.plain_for >= least);
  return space.area(plain ? Backing::plain : request.backing, size_class_of(request.size));
}

void Arena::log_allocation(Block& block, const Origin* origin) {
  if (origin != nullptr && origin->stack) notes_of(block).stack = origin->stack;
  log(Action::allocate, block, origin);
}

Block& Arena::retire_with_notes(Block& block, const Origin* origin) {
  log(Action::free_requested, block, origin);
  if (block.attachment && find_notes(block)->ticket != 0) {
    freed_tickets_.push_back(find_notes(block)->ticket);
  }
  if (has_uses(block)) {
    block.state = BlockState::pending;
    ledger_.stats().pending_bytes.add(block.size);
    return block;
  }
  return make_free_with_notes(block, origin);
}

void Arena::finish_pending(Block& block) {
  ledger_.stats().pending_bytes.remove(block.size);
  make_free_with_notes(block, nullptr);
}

Block& Arena::make_free_with_notes(Block& block, const Origin* origin) {
  log(Action::free_completed, block, origin);
  Loan* loan = loan_of(block);
  const bool is_demoted = block.attachment && find_notes(block)->is_demoted;
  block.attachment.reset();
  if (loan == nullptr) {
    Block& freed = make_free(block);
    if (is_demoted) demoted_.withdraw_from(freed);
    return freed;
  }
  const Caller caller{stream_of(block), origin};
  log(Action::unmap, {block.address, loan->size}, area_of(block), caller);
  for (const Loan::Extent& extent : loan->extents)
    log(Action::map, extent.pages, *extent.area, caller);
  count_reusable(block);
  loans_.give_back(*loan);
  return block;
}

Receipt Arena::hand_out(const Loan& loan, const Request& request) {
  for (const Loan::Extent& extent : loan.extents) {
    log(Action::unmap, extent.pages, *extent.area, request.caller);
  }
  log(Action::map, {loan.head->address, loan.size}, area_of(*loan.head), request.caller);
  return hand_out(*loan.head, request.size, request.caller.origin);
}

void Arena::note_use(Block& block, const Use& use) {
  if (Journal* journal = ledger_.journal()) journal->used(block.address, use.stream);
  add_use(block, use);
}

void Arena::follow(Block& block, std::uint64_t ticket) {
  // A free must not allocate, so there is room for the ticket of every live block.
  const std::size_t most = freed_tickets_.size() + ledger_.stats().live_blocks.all.current;
  if (freed_tickets_.capacity() < most) freed_tickets_.reserve(2 * most);
  notes_of(block).ticket = ticket;
}

std::vector<std::uint64_t> Arena::take_freed() {
  std::vector<std::uint64_t> tickets = freed_tickets_;  // That keeps its capacity.
  freed_tickets_.clear();
  return tickets;
}

Block* Arena::live_block_around(Address address) const {
  if (Block* block = live_.find(address)) return block;
  for (const Space& space : spaces_.all()) {
    for (const Area* area : space.areas()) {
      Block* block = area->block_at(address);
      if (block != nullptr) return block->state == BlockState::live ? block : nullptr;
    }
  }
  return nullptr;
}

void Arena::add_page(const Area& area, PageTable& source, Address home) {
  table_.move_in(source, home, home);
  const Page& page = table_.page_at(home);
  add_held(area, page.size, page.place);
}

void Arena::move_page(const Area& from_area, Address from, const Area& to_area, Address to) {
  table_.move_in(table_, from, to);
  if (&from_area == &to_area) return;
  const Page& page = table_.page_at(to);
  remove_held(from_area, page.size, page.place);
  add_held(to_area, page.size, page.place);
}

Pages Arena::remove_pages(const Area& area, Range range) {
  Pages pages = table_.take(range);
  for (const std::unique_ptr<Page>& page : pages) {
    remove_held(area, page->size, page->place);
    if (page->place == Place::device) budget_.note_release(page->size);
  }
  return pages;
}

void Arena::add_paused(const Area& area, Bytes size) {
  area.footprint.held += size;
  ledger_.stats().paused_bytes.add(size);
}

void Arena::remove_paused(const Area& area, Bytes size) {
  area.footprint.held -= size;
  ledger_.stats().paused_bytes.remove(size);
}

Block& Arena::add_segment(Area& area, Range range, const Caller& caller, std::int32_t serial) {
  area.segment_serials[range.start] =
      serial != 0 ? serial : static_cast<std::int32_t>(++segments_made_ % INT32_MAX);
  ledger_.stats().segments.add(area.size_class, 1);
  add_held(area, range.size);
  log(Action::segment_allocate, range, area, caller);
  return area.add_segment(range, caller.stream);
}

std::int32_t Arena::remove_segment(Block& whole, const Origin* origin) {
  Area& area = area_of(whole);
  const Range range = whole.range();
  // NCCL must hear of this while the segment is still there.
  log(Action::segment_free, range, area, {stream_of(whole), origin});
  ledger_.stats().segments.remove(area.size_class, 1);
  remove_held(area, range.size);
  budget_.note_release(range.size);
  area.remove_range(whole);
  return area.segment_serials.extract(range.start).mapped();
}

void Arena::add_held(const Area& area, Bytes size, Place place) {
  area.footprint.held += size;
  if (area.backing == Backing::plain) plain_held_ += size;
  ledger_.count_gained(area.space.id, area.size_class, size, place);
}

void Arena::remove_held(const Area& area, Bytes size, Place place) {
  area.footprint.held -= size;
  if (area.backing == Backing::plain) plain_held_ -= size;
  ledger_.count_released(area.space.id, area.size_class, size, place);
}

Bytes Arena::reservable_bytes() const {
  return paging_ ? ledger_.held() - plain_held_ : spaces_.main().plain.held;
}

void Arena::log(Action action, const Block& block, const Origin* origin) {
  if (!ledger_.history().is_active()) return;
  Record record{
      action, {block.address, block.requested}, stream_of(block), area_of(block).space.id};
  if (origin != nullptr) record.origin = *origin;
  if (!record.origin.stack) record.origin.stack = stack_of(block);
  ledger_.record(std::move(record));
}

void Arena::log(Action action, Range range, const Area& area, const Caller& caller) {
  if (!ledger_.history().is_active()) return;
  ledger_.record({action, range, caller.stream, area.space.id,
                  caller.origin != nullptr ? *caller.origin : Origin{}});
}

}  // namespace torch_pool
