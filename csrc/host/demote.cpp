// Putting host pages under live blocks.

#include <unordered_set>

#include "base/on_exit.h"
#include "host/demotion.h"

namespace torch_pool {
namespace {

Bytes used_bytes_in(Range home, Block& near) {
  Bytes used = 0;
  for (const Block* block : blocks_over(home, near)) {
    const bool is_unused = block->is_free() || block->state == BlockState::withdrawn_free;
    used += is_unused ? 0 : block->range().within(home).size;
  }
  return used;
}

/// Makes the device pages of a range one free block of the main space, at `start`.
void keep_idle(const ArenaLock& lock, const Outgoing& outgoing, Address start) {
  Area& area = lock->spaces().main().area(Backing::paged, SizeClass::large);
  const Range range{start, outgoing.range.size};
  for (const auto& [home, place] : lock->table().homes_in(outgoing.range)) {
    lock->move_page(*outgoing.area, home.start, area, start + (home.start - outgoing.range.start));
  }
  lock->budget().add_addresses(range.size);
  area.add_segment(range, Stream{});
  lock->log(Action::map, range, area, {});
}

void add_host_pages(const ArenaLock& lock, Outgoing& outgoing) {
  Block* near = lock->live().find(outgoing.anchor);
  if (near == nullptr) near = outgoing.area->block_at(outgoing.range.start);
  PageTable added;
  Address at = outgoing.range.start;
  for (HostPage& each : std::exchange(outgoing.host_pages, {})) {
    const Range home{at, each.page->size};
    added.put(at, std::move(each.page));
    lock->add_page(*outgoing.area, added, at);
    lock->demoted().add(home, *near);
    at = home.end();
  }
}

}  // namespace

std::vector<Demotion::UsedPage> Demotion::coldest(const Session& session,
                                                  std::span<const Address> cold, Bytes size,
                                                  bool counts_host_pages) {
  std::vector<UsedPage> pages;
  std::unordered_set<const Block*> seen;
  std::map<Address, Bytes> warm_bytes;  // In each page that a cold block touches.
  Bytes found = 0;
  const ArenaLock lock = arena_.lock();
  for (const Address start : cold) {
    if (found >= size) break;
    Block* block = lock->live().find(start);
    if (block == nullptr || area_of(*block).backing != Backing::paged || is_shared(*block) ||
        !session.has(area_of(*block).space) || !seen.insert(block).second) {
      continue;
    }
    if (Loan* loan = loan_of(*block)) lock->loans().make_permanent(*loan);
    for (Address at = start; at < block->end() && found < size;) {
      const Home home = lock->table().home_at(at);
      at = home.range.end();
      const auto [warm, is_new] = warm_bytes.try_emplace(home.range.start);
      if (is_new) warm->second = used_bytes_in(home.range, *block);
      warm->second -= block->range().within(home.range).size;
      if (warm->second > 0) continue;
      pages.push_back({&area_of(*block), home, start});
      if (counts_host_pages || home.place == Place::device) found += home.range.size;
    }
  }
  return pages;
}

Bytes Demotion::demote_pages(const Session& session, std::vector<UsedPage> cold, bool is_limited) {
  std::vector<Outgoing> outgoing = take_unchanged(session, cold);
  const OnExit put_back([&] {
    for (Outgoing& each : outgoing) cache_.put(std::move(each.host_pages));
  });
  // What does not fit under the limit is the warmest.
  const Bytes room = arena_.lock()->budget().room_on_host();
  const Bytes most = is_limited ? room + cache_.spare_bytes(HostUse::offloading) : kUnlimited;
  std::vector<Outgoing> changed = ranges_of(std::move(cold), most);
  take_host_pages(changed, is_limited);
  std::ranges::move(changed, std::back_inserter(outgoing));
  Bytes moved = 0;
  // Device pages that a reservation needs stay in the pool, idle, at these addresses.
  std::optional<Range> elsewhere;
  const auto prepare = [&](const Outgoing& each) {
    if (const ArenaLock lock = arena_.lock();
        lock->reservable_bytes() >= lock->budget().floor() + each.range.size) {
      return true;
    }
    const std::optional<Address> start = map_elsewhere(each.range);
    if (start) elsewhere = Range{*start, each.range.size};
    return start.has_value();
  };
  const auto adopt = [&](const ArenaLock& lock, Outgoing& each, PageSupply::Batch& batch) {
    if (const std::optional<Range> range = std::exchange(elsewhere, std::nullopt)) {
      keep_idle(lock, each, range->start);
    } else {
      pages_.supply.retire(lock->remove_pages(*each.area, each.range), batch);
    }
    add_host_pages(lock, each);
    moved += each.range.size;
  };
  swap_.to_host(session, outgoing, {adopt, prepare});
  if (const std::optional<Range> unused = elsewhere) pages_.mapper.free_addresses(*unused);
  return moved;
}

std::vector<Outgoing> Demotion::take_unchanged(const Session& session,
                                               std::vector<UsedPage>& cold) {
  std::vector<Range> ranges = cache_.kept_copies();
  if (ranges.empty()) return {};
  std::map<Address, UsedPage> left;
  for (const UsedPage& page : cold) {
    if (page.home.place == Place::device) left.emplace(page.home.range.start, page);
  }
  std::erase_if(ranges, [&](Range range) {
    Address at = range.start;
    while (at < range.end() && left.contains(at) && left.at(at).area == left.at(range.start).area) {
      at = left.at(at).home.range.end();
    }
    return at != range.end();
  });
  const std::vector<Fingerprint> prints = swap_.fingerprints(session, ranges);
  std::vector<Outgoing> outgoing;
  for (std::size_t at = 0; at < prints.size(); ++at) {
    const Range range = ranges[at];
    HostPage kept = cache_.take_copy(range, prints[at]);
    if (!kept.page) continue;
    const UsedPage& first = left.at(range.start);
    Outgoing& each = outgoing.emplace_back(Outgoing{first.area, range, first.anchor});
    each.copies.push_back({range, kept.page->window, kept.page.get()});
    each.host_pages.push_back(std::move(kept));
    each.is_copied = true;
    std::erase_if(cold, [&](const UsedPage& page) { return range.contains(page.home.range); });
  }
  return outgoing;
}

std::vector<Outgoing> Demotion::ranges_of(std::vector<UsedPage> cold, Bytes most) {
  Bytes whole = 0;
  std::erase_if(cold, [&](const UsedPage& page) {
    if (page.home.place == Place::host || page.home.range.size > most - whole) return true;
    whole += page.home.range.size;
    return false;
  });
  std::ranges::sort(cold, {}, [](const UsedPage& page) { return page.home.range.start; });
  std::vector<Outgoing> outgoing;
  for (const ArenaLock lock = arena_.lock(); const auto& [area, home, anchor] : cold) {
    add_outgoing(outgoing, *area, home.range, anchor, whole);
  }
  return outgoing;
}

void Demotion::take_host_pages(std::vector<Outgoing>& outgoing, bool is_limited) {
  const auto take_pages = [&](Outgoing& each) {
    const Bytes left = is_limited ? arena_.lock()->budget().room_on_host() : kUnlimited;
    bool has_taken = false;
    pages_.driver.attempt([&] { has_taken = each.take_pages(cache_, HostUse::offloading, left); });
    return has_taken;
  };
  const auto first_without = std::ranges::find_if_not(outgoing, [&](Outgoing& each) {
    if (take_pages(each)) return true;
    cache_.release(HostUse::offloading);  // The spares may be too large.
    return take_pages(each);
  });
  outgoing.erase(first_without, outgoing.end());
}

std::optional<Address> Demotion::map_elsewhere(Range range) {
  std::optional<Address> start;
  pages_.driver.attempt([&] { start = pages_.driver.reserve_addresses(range.size); });
  if (!start) return std::nullopt;
  const std::vector<Mapper::Mapping> wanted = mappings_of(arena_.lock(), range, *start);
  if (pages_.driver.attempt([&] { pages_.mapper.map(wanted); })) return start;
  pages_.mapper.free_addresses({*start, range.size});
  return std::nullopt;
}

}  // namespace torch_pool
