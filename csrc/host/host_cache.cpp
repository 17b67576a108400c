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
  spare_bytes_.at(index_of(use)) -= std::prev(above)->first.second;
  return std::move(spare_.extract(std::prev(above)).mapped());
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

void HostCache::put(Pages pages) {
  for (std::unique_ptr<Page>& page : pages) put(counted(std::move(page), HostUse::offloading));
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
