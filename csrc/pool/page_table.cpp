#include "pool/page_table.h"

#include "base/errors.h"

namespace torch_pool {

std::vector<Range> stretches_of(std::span<const Placement> placements) {
  std::vector<Range> stretches;
  for (const Placement& placement : placements) append_joined(stretches, placement.to);
  return stretches;
}

// New mappings count as stale until all have succeeded, so undoing them needs no call that could
// fail in its turn.
bool PageTable::place(std::span<const Placement> placements) {
  for (const Placement& placement : placements) unmap_stale(placement.to);
  Pages fresh;
  const auto give_up = [&] {
    std::ranges::move(fresh, std::back_inserter(retired_));
    release_retired();
  };
  try {
    if (create_and_map(placements, fresh)) {
      for (const Range& stretch : stretches_of(placements)) {
        driver_.grant_access(stretch, devices_);
        ++activity_.access_grants;
      }
      commit(placements, fresh);
      return true;
    }
  } catch (const DriverError& error) {
    // Mapping needs device memory too, for page tables.
    if (error.cause() != DriverError::Cause::out_of_memory) {
      give_up();
      throw;
    }
  }
  give_up();
  return false;
}

bool PageTable::create_and_map(std::span<const Placement> placements, Pages& fresh) {
  for (const Placement& placement : placements) {
    if (placement.from) continue;
    const std::optional<PageHandle> handle = create(placement);
    if (!handle) return false;
    ++activity_.pages_created;
    fresh.push_back(std::make_unique<Page>(Page{*handle, placement.to.size, placement.place, {}}));
  }
  auto next_fresh = fresh.begin();
  for (const auto& [to, from, place] : placements) {
    Page& page = from ? *homes_.at(*from) : **next_fresh++;
    driver_.map(to, page.handle);
    ++activity_.pages_mapped;
    add_stale(to.start, page);
  }
  return true;
}

std::optional<PageHandle> PageTable::create(const Placement& placement) {
  constexpr Bytes kMostHostCredit = 128 * kMiB;
  const Bytes size = placement.to.size;
  if (placement.place == Place::device) return driver_.create_page(size);
  // The driver takes host memory until the kernel kills someone, and other ranks take it too.
  if (host_credit_ < size) {
    host_credit_ = std::min(driver_.host_memory().spare(), std::max(size, kMostHostCredit));
  }
  if (host_credit_ < size) return std::nullopt;
  host_credit_ -= size;
  return driver_.create_host_page(size);
}

void PageTable::commit(std::span<const Placement> placements, Pages& fresh) {
  auto next_fresh = fresh.begin();
  for (const auto& [to, from, place] : placements) {
    forget_stale(to.start);
    std::unique_ptr<Page> page = std::move(from ? homes_.extract(*from).mapped() : *next_fresh++);
    if (from) {
      add_stale(*from, *page);
      ++activity_.pages_moved;
    }
    homes_.emplace(to.start, std::move(page));
  }
}

bool PageTable::replace(Range home, Address source) {
  std::vector<Placement> placements;
  for (const auto& [range, place] : homes_in({source, home.size})) {
    placements.push_back({{home.start + (range.start - source), range.size}, range.start});
  }
  std::unique_ptr<Page> old = std::move(homes_.extract(home.start).mapped());
  add_stale(home.start, *old);
  const auto put_back = [&] {
    if (std::ranges::count(old->stale, home.start) == 0) {
      insist([&] { unmap_stale(home); });
      insist([&] { driver_.map(home, old->handle); });
      add_stale(home.start, *old);
      insist([&] { driver_.grant_access(home, devices_); });
    }
    forget_stale(home.start);
    homes_.emplace(home.start, std::move(old));
  };
  try {
    if (place(placements)) {
      retired_.push_back(std::move(old));
      release_retired();
      return true;
    }
  } catch (const DriverError&) {
    put_back();
    throw;
  }
  put_back();
  return false;
}

void PageTable::retire(Range range) {
  auto home = homes_.lower_bound(range.start);
  while (home != homes_.end() && home->first < range.end()) {
    add_stale(home->first, *home->second);
    retired_.push_back(std::move(home->second));
    home = homes_.erase(home);
  }
}

void PageTable::release_retired() {
  std::erase_if(retired_, [&](const std::unique_ptr<Page>& page) {
    return attempt([&] {
      while (!page->stale.empty()) unmap(page->stale.back(), *page);
      driver_.release_page(page->handle);
      ++activity_.pages_released;
    });
  });
}

void PageTable::unmap_stale(Range range) {
  auto at = stale_.lower_bound(range.start);
  if (at != stale_.begin()) --at;
  while (at != stale_.end() && at->first < range.end()) {
    const auto [address, page] = *at++;
    if (range.overlaps({address, page->size})) unmap(address, *page);
  }
}

void PageTable::grant_to(int device) {
  for (const auto& [home, page] : homes_) {
    driver_.grant_access({home, page->size}, {&device, 1});
    ++activity_.access_grants;
  }
  devices_.push_back(device);
}

Range PageTable::whole_pages_in(Range range) const {
  const Range first = home_at(range.start).range;
  const Range last = home_at(range.start + (range.size - 1)).range;
  const Address start = first.start == range.start ? range.start : first.end();
  const Address end = last.end() == range.end() ? range.end() : last.start;
  return {start, end > start ? end - start : 0};
}

Home PageTable::home_at(Address address) const {
  const auto above = homes_.upper_bound(address);
  TP_CHECK(above != homes_.begin(), "the address has no page");
  const Range home{std::prev(above)->first, std::prev(above)->second->size};
  TP_CHECK(address < home.end(), "the address has no page");
  return {home, std::prev(above)->second->place};
}

std::vector<Home> PageTable::homes_in(Range range) const {
  std::vector<Home> found;
  for (auto at = homes_.lower_bound(range.start);
       at != homes_.end() && at->first + at->second->size <= range.end(); ++at) {
    found.push_back({{at->first, at->second->size}, at->second->place});
  }
  return found;
}

Bytes PageTable::retired_bytes(Place place) const {
  Bytes total = 0;
  for (const auto& page : retired_) total += page->place == place ? page->size : 0;
  return total;
}

void PageTable::add_stale(Address address, Page& page) {
  stale_.emplace(address, &page);
  page.stale.push_back(address);
  stale_bytes_ += page.size;
}

void PageTable::forget_stale(Address address) {
  Page& page = *stale_.extract(address).mapped();
  std::erase(page.stale, address);
  stale_bytes_ -= page.size;
}

void PageTable::unmap(Address address, const Page& page) {
  driver_.unmap({address, page.size});
  ++activity_.pages_unmapped;
  forget_stale(address);
}

void PageTable::check_invariants(std::span<const Range> backed, Bytes on_host) const {
  std::size_t homes = 0;
  for (const Range& range : backed) {
    Address cursor = range.start;
    for (; cursor < range.end(); cursor = home_at(cursor).range.end(), ++homes) {
      TP_CHECK(homes_.contains(cursor), "backed addresses do not start with a page");
    }
    TP_CHECK(cursor == range.end(), "a page sticks out into a hole");
    const auto above = stale_.lower_bound(range.end());
    TP_CHECK(above == stale_.begin() ||
                 std::prev(above)->first + std::prev(above)->second->size <= range.start,
             "a stale mapping lies under backed addresses");
  }
  TP_CHECK(homes == homes_.size(), "a page is lost or counted twice");
  for (const auto& [home, page] : homes_) on_host -= page->place == Place::host ? page->size : 0;
  TP_CHECK(on_host == 0, "host bytes drifted");
  Bytes stale = 0;
  for (const auto& [address, page] : stale_) {
    TP_CHECK(std::ranges::count(page->stale, address) == 1, "a page forgot a stale mapping");
    stale += page->size;
  }
  TP_CHECK(stale == stale_bytes_, "stale bytes drifted");
}

}  // namespace torch_pool
