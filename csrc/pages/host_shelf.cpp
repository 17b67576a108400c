#include "pages/host_shelf.h"

#include <bit>

#include "base/on_exit.h"

namespace torch_pool {

HostPages HostShelf::take(Bytes size, Bytes room, Bytes largest) {
  HostPages taken;
  const OnExit put_back([&] { put(std::move(taken)); });
  for (Bytes missing = size; missing > 0; missing -= taken.back().page->size) {
    HostPage next = take_spare(missing);
    if (!next.page) {
      // Few sizes, so that the same pages fit other stretches later.
      const Bytes units = std::max<Bytes>(1, std::min(missing, largest) / granularity_);
      const Bytes fresh = std::bit_floor(units) * granularity_;
      if (missing > room) return {};
      room -= fresh;
      next = {supply_.create(fresh, Place::host), Grant(kept_, fresh)};
      if (!next.page) return {};
    }
    if (!mapper_.open_window(*taken.emplace_back(std::move(next)).page)) return {};
  }
  return std::exchange(taken, {});
}

HostPage HostShelf::take_spare(Bytes size) {
  const std::scoped_lock lock(mutex_);
  const auto above = spare_.upper_bound(size);
  if (above == spare_.begin()) return {};
  size_ -= std::prev(above)->first;
  return std::move(spare_.extract(std::prev(above)).mapped());
}

HostPage HostShelf::take_any() {
  HostPage taken = take_spare(kUnlimited);
  const OnExit put_back([&] {
    if (taken.page) put(std::move(taken));
  });
  return taken.page && mapper_.open_window(*taken.page) ? std::move(taken) : HostPage{};
}

void HostShelf::put(HostPage page) {
  const std::scoped_lock lock(mutex_);
  const Bytes size = page.page->size;
  size_ += size;
  spare_.emplace(size, std::move(page));
}

void HostShelf::put(HostPages pages) {
  for (HostPage& page : pages) put(std::move(page));
}

void HostShelf::put(Pages pages) {
  for (std::unique_ptr<Page>& page : pages) {
    Grant grant(kept_, page->size);
    put(HostPage{std::move(page), std::move(grant)});
  }
}

bool HostShelf::release(const std::function<bool()>& wait) {
  HostPages taken;
  const OnExit put_back([&] { put(std::move(taken)); });
  for (HostPage each = take_spare(kUnlimited); each.page; each = take_spare(kUnlimited)) {
    taken.push_back(std::move(each));
  }
  if (taken.empty() || !wait()) return false;
  PageSupply::Batch batch;
  for (auto& [page, grant] : std::exchange(taken, {})) {
    batch.push_back({std::move(page), std::move(grant)});
  }
  supply_.release(std::move(batch));
  return true;
}

}  // namespace torch_pool
