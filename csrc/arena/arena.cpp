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

Arena::Lock Arena::lock_settled(const Space& space) {
  for (;; transit_.wait()) {
    if (Lock held = lock(); space.presence != Presence::changing) return held;
  }
}

Arena::Lock Arena::lock_present(const Space& space) {
  Lock held = lock_settled(space);
  if (space.is_present()) return held;
  throw PauseError("cannot allocate while " + subject_of(space.tag) +
                   " is paused; call torch_pool.resume() first");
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

std::pair<std::shared_ptr<Space>, Area*> Arena::locate(const Request& request) {
  Lock held = lock_settled(spaces_.main());
  const std::shared_ptr<Space> space = find_space(request, true)->shared_from_this();
  held.unlock();
  held = lock_present(*space);
  return {space, &area_in(*space, request)};
}

void Arena::log_allocation(Block& block, const Origin* origin) {
  if (origin != nullptr && origin->stack) notes_of(block).stack = origin->stack;
  log(Action::allocate, block, origin);
}

Block& Arena::retire_with_notes(Block& block, const Origin* origin) {
  log(Action::free_requested, block, origin);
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
