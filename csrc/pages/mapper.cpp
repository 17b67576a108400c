#include "pages/mapper.h"

#include "base/on_exit.h"

namespace torch_pool {

void Mapper::map(std::span<const Mapping> wanted) {
  std::vector<Range> stretches;
  for (const auto& [start, page] : wanted) append_joined(stretches, {start, page->size});
  // See Note [Map before granting].
  const std::scoped_lock lock(mutex_);
  for (const Range& range : stretches) unmap_overlapping(range);
  for (const auto& [start, page] : wanted) map_one(start, *page);
  for (const Range& range : stretches) {
    driver_.grant_access(range, devices_);
    activity_.count(&Activity::access_grants);
  }
}

void Mapper::unmap(Range range) {
  const std::scoped_lock lock(mutex_);
  unmap_overlapping(range);
}

void Mapper::unmap_everywhere(Page& page) {
  const std::scoped_lock lock(mutex_);
  while (!page.mappings.empty()) unmap_one(page.mappings.back(), page);
  if (page.window == Address{}) return;
  driver_.free_addresses({page.window, page.size});
  page.window = {};
}

bool Mapper::open_window(Page& page) {
  if (page.window != Address{}) return true;
  const std::optional<Address> start = driver_.reserve_addresses(page.size);
  if (!start) return false;
  try {
    map(*start, page);
  } catch (const DriverError&) {
    free_addresses({*start, page.size});
    throw;
  }
  page.window = *start;
  return true;
}

void Mapper::free_addresses(Range range) {
  driver_.attempt([&] {
    driver_.insist([&] {
      unmap(range);
      driver_.free_addresses(range);
    });
  });
}

void Mapper::add_peer(int device) {
  const std::scoped_lock lock(mutex_);
  if (std::ranges::count(devices_, device) > 0) return;
  for (const auto& [start, size] : guests_) driver_.grant_access({start, size}, {&device, 1});
  for (const auto& [start, page] : mappings_) grant_to_peer({start, page->size}, *page, device);
  devices_.push_back(device);
}

void Mapper::add_guest(Range range) {
  const std::scoped_lock lock(mutex_);
  driver_.grant_access(range, devices_);
  guests_.emplace(range.start, range.size);
}

void Mapper::remove_guest(Range range) {
  const std::scoped_lock lock(mutex_);
  guests_.erase(range.start);
}

PageName Mapper::name_page_at(Address start) {
  static std::atomic<std::uint64_t> named{0};
  const std::scoped_lock lock(mutex_);
  Page& page = shared_page_at(start);
  if (page.name == kUnnamed) page.name = PageName{++named};
  return page.name;
}

Descriptor Mapper::export_page_at(Address start) {
  const std::scoped_lock lock(mutex_);
  return driver_.export_page(shared_page_at(start).handle);
}

Page& Mapper::shared_page_at(Address start) {
  const auto found = mappings_.find(start);
  if (found == mappings_.end()) throw Error("the sending process has freed the tensor");
  return *found->second;
}

const Page* Mapper::page_at(Address start) {
  const std::scoped_lock lock(mutex_);
  const auto found = mappings_.find(start);
  return found != mappings_.end() ? found->second : nullptr;
}

void Mapper::map_one(Address start, Page& page) {
  driver_.map({start, page.size}, page.handle);
  activity_.count(&Activity::pages_mapped);
  mappings_.emplace(start, &page);
  page.mappings.push_back(start);
  page.was_unmapped = false;
  if (page.place == Place::device) mapped_bytes_ += page.size;
}

void Mapper::grant_to_peer(Range range, Page& page, int device) {
  activity_.count(&Activity::access_grants);
  if (!page.was_unmapped) return driver_.grant_access(range, {&device, 1});
  // The page is mapped once more for the time of the grant. See Note [Map before granting].
  const std::optional<Address> start = driver_.reserve_addresses(page.size);
  if (!start) throw Error("there are no addresses left to give another device access with");
  const Range spare{*start, page.size};
  const OnExit free_spare([&] { driver_.attempt([&] { driver_.free_addresses(spare); }); });
  driver_.map(spare, page.handle);
  const OnExit unmap_spare([&] { driver_.attempt([&] { driver_.unmap(spare); }); });
  driver_.grant_access(range, {&device, 1});
}

void Mapper::unmap_overlapping(Range range) {
  auto at = mappings_.lower_bound(range.start);
  if (at != mappings_.begin()) --at;
  while (at != mappings_.end() && at->first < range.end()) {
    const auto [start, page] = *at++;
    if (range.overlaps({start, page->size})) unmap_one(start, *page);
  }
}

void Mapper::unmap_one(Address start, Page& page) {
  driver_.unmap({start, page.size});
  activity_.count(&Activity::pages_unmapped);
  mappings_.erase(start);
  std::erase(page.mappings, start);
  page.was_unmapped = true;
  if (page.place == Place::device) mapped_bytes_ -= page.size;
}

}  // namespace torch_pool
