#include "host/host_cache.h"

#include <bit>

#include "base/on_exit.h"

namespace torch_pool {

HostPages HostCache::take(HostUse use, Bytes size, Bytes room, Bytes largest) {
  const HostUse other = use == HostUse::pausing ? HostUse::offloading : HostUse::pausing;
  const Bytes granularity = pages_.driver.traits().granularity;
  HostPages taken;
  const OnExit put_back([&] { put(std::move(taken)); });
  for (Bytes missing = size; missing > 0; missing -= taken.back().page->size) {
    HostPage next = take_spare(use, missing);
    if (!next.page) {
      if (missing > room) return {};
      std::unique_ptr<Page> page = take_spare(other, missing).page;
      // Few sizes, so that the same pages fit other stretches later.
      const Bytes units = std::max<Bytes>(1, std::min(missing, largest) / granularity);
      if (!page) page = pages_.supply.create(std::bit_floor(units) * granularity, Place::host);
      if (!page) return {};
      room -= page->size;
      next = counted(std::move(page), use);
    }
    if (!pages_.mapper.open_window(*taken.emplace_back(std::move(next)).page)) return {};
  }
  return std::exchange(taken, {});
}

HostPage HostCache::counted(std::unique_ptr<Page> page, HostUse use) {
  Grant grant(use == HostUse::pausing ? for_pausing_ : pages_.grants.cached_on_host, page->size);
  return {std::move(page), use, std::move(grant)};
}

HostPage HostCache::take_spare(HostUse use, Bytes size) {
  const std::scoped_lock lock(mutex_);
  const auto above = spare_.upper_bound({use, size});
  if (above == spare_.begin() || std::prev(above)->first.first != use) return {};
  return extract(std::prev(above));
}

HostPage HostCache::extract(Spares::iterator spare) {
  HostPage taken = std::move(spare_.extract(spare).mapped());
  spare_bytes_.at(index_of(taken.use)) -= taken.page->size;
  taken.last_home = {};
  taken.contents.reset();
  return taken;
}

HostCache::Spares::iterator HostCache::last_at(Range home) {
  const auto [first, last] = spare_.equal_range({HostUse::offloading, home.size});
  const auto found =
      std::find_if(first, last, [&](auto& each) { return each.second.last_home == home.start; });
  return found != last ? found : spare_.end();
}

void HostCache::keep_copy(Range home, Fingerprint contents) {
  const std::scoped_lock lock(mutex_);
  if (const auto found = last_at(home); found != spare_.end()) found->second.contents = contents;
}

std::vector<Range> HostCache::kept_copies() {
  std::vector<Range> homes;
  const std::scoped_lock lock(mutex_);
  for (const auto& [key, spare] : spare_) {
    if (spare.contents) homes.push_back({spare.last_home, spare.page->size});
  }
  return homes;
}

HostPage HostCache::take_copy(Range home, Fingerprint contents) {
  const std::scoped_lock lock(mutex_);
  const auto found = last_at(home);
  return found != spare_.end() && found->second.contents == contents ? extract(found) : HostPage{};
}

HostPage HostCache::take_any(HostUse use) {
  HostPage taken = take_spare(use, kUnlimited);
  const OnExit put_back([&] {
    if (taken.page) put(std::move(taken));
  });
  return taken.page && pages_.mapper.open_window(*taken.page) ? std::move(taken) : HostPage{};
}

void HostCache::put(HostPage page) {
  const std::scoped_lock lock(mutex_);
  const std::pair key{page.use, page.page->size};
  spare_bytes_.at(index_of(page.use)) += page.page->size;
  spare_.emplace(key, std::move(page));
}

void HostCache::put(HostPages pages) {
  for (HostPage& page : pages) put(std::move(page));
}

/// An older copy of these addresses is of no use any more, and must not be taken for a new one.
void HostCache::forget_copies_of(Range home) {
  const std::scoped_lock lock(mutex_);
  for (auto& [key, spare] : spare_) {
    if (!Range{spare.last_home, spare.page->size}.overlaps(home)) continue;
    spare.last_home = {};
    spare.contents.reset();
  }
}

void HostCache::put(Pages pages, Address home) {
  for (std::unique_ptr<Page>& page : pages) {
    if (home != Address{}) forget_copies_of({home, page->size});
    HostPage spare = counted(std::move(page), HostUse::offloading);
    spare.last_home = home;
    put(std::move(spare));
  }
}

bool HostCache::release(HostUse use, const std::function<bool()>& wait) {
  HostPages taken;
  const OnExit put_back([&] { put(std::move(taken)); });
  for (HostPage each; (each = take_spare(use, kUnlimited)).page;) taken.push_back(std::move(each));
  if (taken.empty() || !wait()) return false;
  PageSupply::Batch batch;
  for (HostPage& each : std::exchange(taken, {})) {
    batch.push_back({std::move(each.page), std::move(each.grant)});
  }
  pages_.supply.release(std::move(batch));
  return true;
}

}  // namespace torch_pool
