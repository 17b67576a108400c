#include "host/page_swap.h"

#include <bit>

namespace torch_pool {
namespace {

struct SwapTuning {
  /// Small enough that the first pages are swapped while the later ones are copied.
  Bytes range_size = 64 * kMiB;
  /// Mapping a host page takes as long as copying 16 MiB, on top of what its bytes take. So a large
  /// swap gets about this many larger ones,
  Bytes host_pages_per_swap = 16;
  /// up to this size, since each can only come back whole.
  Bytes largest_host_page = 128 * kMiB;
};
constexpr SwapTuning kSwap;

}  // namespace

bool Outgoing::take_pages(HostCache& cache, HostUse use, Bytes room) {
  host_pages = cache.take(use, range.size, room, largest_page);
  Address at = range.start;
  for (const HostPage& each : host_pages) {
    copies.push_back({{at, each.page->size}, each.page->window, each.page.get()});
    at = at + each.page->size;
  }
  return !host_pages.empty();
}

void add_outgoing(std::vector<Outgoing>& outgoing, Area& area, Range home, Address anchor,
                  Bytes whole) {
  const Bytes page = std::clamp(std::bit_floor(whole / kSwap.host_pages_per_swap),
                                HostCache::kUsualPage, kSwap.largest_host_page);
  // Two ranges of a heap may adjoin, but no block or page spans both.
  if (outgoing.empty() || outgoing.back().area != &area ||
      outgoing.back().range.end() != home.start || area.ranges().contains(home.start) ||
      outgoing.back().range.size >= std::max(kSwap.range_size, page)) {
    outgoing.push_back({&area, {home.start, 0}, anchor, page});
  }
  outgoing.back().range.size += home.size;
}

std::vector<Mapper::Mapping> mappings_of(const ArenaLock& lock, Range range, Address start) {
  std::vector<Mapper::Mapping> mappings;
  for (const auto& [home, place] : lock->table().homes_in(range)) {
    mappings.push_back({start + (home.start - range.start), &lock->table().page_at(home.start)});
  }
  return mappings;
}

PageSwap::Session::Session(PageSwap& swap, const Choose& choose) : swap_(swap) {
  Transit& transit = swap_.arena_.transit();
  ArenaLock lock = swap_.arena_.lock();
  while (swap_.is_busy_(lock)) {
    lock.unlock();
    transit.wait();
    lock.lock();
  }
  spaces_ = choose(lock);
  ticket_.emplace(transit);
  swap_.is_busy_(lock) = true;
  for (Space* space : spaces_) before_ = std::exchange(space->presence, Presence::changing);
  lock.unlock();
  ticket_->wait_for_earlier();
}

PageSwap::Session::~Session() {
  const ArenaLock lock = swap_.arena_.lock();
  if (before_) finish(lock, *before_);
  swap_.is_busy_(lock) = false;
}

void PageSwap::Session::finish(const ArenaLock& /*lock*/, Presence presence) {
  for (Space* space : spaces_) space->presence = presence;
  before_.reset();
}

PageSwap::~PageSwap() {
  if (const std::optional<Stream> stream = stream_) {
    order_.driver.attempt([&] { order_.driver.destroy_stream(*stream); });
  }
}

bool PageSwap::wait_for_device(Stream current) {
  order_.captures.refresh(current);
  return !order_.driver.is_capturing(current) && reclaimer_.drain();
}

void PageSwap::wait_for_device_to(const std::string& verb, Stream current) {
  if (!wait_for_device(current))
    throw PauseError("cannot " + verb + " during a CUDA graph capture");
}

Stream PageSwap::copy_stream() {
  if (!stream_) stream_ = order_.driver.create_stream();
  return *stream_;
}

void PageSwap::wait_for_copies() {
  if (const std::optional<Stream> stream = stream_) {
    order_.driver.insist([&] { wait_for(order_.driver, *stream); });
  }
}

void PageSwap::to_host(const Session& /*session*/, std::span<Outgoing> outgoing,
                       const Steps& steps) {
  Events copied;
  try {
    copied = queue_copies(outgoing);
  } catch (const DriverError&) {
    wait_for_copies();
    throw;
  }
  for (std::size_t at = 0; at < outgoing.size(); ++at) {
    Outgoing& each = outgoing[at];
    if (copied[at]) order_.driver.insist([&] { copied[at]->host_wait(); });
    if (!steps.prepare(each)) break;
    if (!map_in_place(each.copies) && !steps.may_leave_unmapped) {
      const auto device_pages = mappings_of(arena_.lock(), each.range, each.range.start);
      order_.driver.insist([&] { pages_.mapper.map(device_pages); });
      break;
    }
    PageSupply::Batch batch;
    steps.adopt(arena_.lock(), each, batch);
    pages_.supply.release(std::move(batch));
  }
  wait_for_copies();
}

Events PageSwap::queue_copies(std::span<const Outgoing> outgoing) {
  StreamCalls& driver = order_.driver;
  Events copied;
  for (const Outgoing& each : outgoing) {
    std::shared_ptr<Event>& done = copied.emplace_back();
    if (each.is_copied || each.copies.empty()) continue;
    for (const HostCopy& copy : each.copies) driver.copy(copy_stream(), copy.start, copy.range);
    done = std::make_shared<Event>(driver, driver.record_event(copy_stream()));
  }
  return copied;
}

bool PageSwap::map_in_place(std::span<const HostCopy> copies) {
  std::vector<Mapper::Mapping> wanted;
  for (const HostCopy& copy : copies) {
    if (copy.page != nullptr) wanted.push_back({copy.range.start, copy.page});
  }
  const ActivityLog::Timer timer(pages_.activity);
  return order_.driver.attempt([&] { order_.driver.insist([&] { pages_.mapper.map(wanted); }); });
}

std::vector<Fingerprint> PageSwap::fingerprints(const Session& /*session*/,
                                                std::span<const Range> ranges) {
  std::vector<Fingerprint> prints;
  if (ranges.empty()) return prints;
  order_.driver.attempt([&] { prints = order_.driver.fingerprints(copy_stream(), ranges); });
  return prints;
}

Miss PageSwap::miss_for(const ArenaLock& lock, Bytes size, const Caller& caller) {
  Space& main = lock->spaces().main();
  return {.space = main.shared_from_this(),
          .area = &main.area(Backing::paged, SizeClass::large),
          .size = size,
          .caller = {Stream{}, caller.origin},
          .at_limit = true};
}

bool PageSwap::to_device(const Session& /*session*/, Miss& miss, std::span<const Slot> slots,
                         std::span<const HostCopy> copies, Grower::Steps steps) {
  bool has_begun = false;
  steps.decide = [&, decide = steps.decide](const ArenaLock& lock) {
    Decision next = decide(lock);
    has_begun = has_begun || std::holds_alternative<BackingPlan>(next);
    return next;
  };
  steps.fill = [&](Range range) { copy_back(order_.driver, copy_stream(), copies, range); };
  steps.wait_for_copies = [&] { wait_for_copies(); };
  // A block must not lead to pages that have gone back to their other homes.
  const auto undo = [&] {
    if (!has_begun) return;
    for (const Slot& slot : slots) order_.driver.insist([&] { pages_.mapper.unmap(slot.range); });
    if (!map_in_place(copies)) throw DriverError("host pages cannot be mapped again");
  };
  bool has_grown = false;
  try {
    has_grown = grower_.grow(miss, steps);
  } catch (const DriverError&) {
    undo();
    throw;
  }
  if (!has_grown) undo();
  return has_grown;
}

}  // namespace torch_pool
