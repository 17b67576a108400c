#include "host/host_heap.h"

#include "base/on_exit.h"

namespace torch_pool {

// Tensors come and go much like a stack, so the lowest free range that fits wastes little.
std::optional<Address> HostHeap::take(Bytes size, Stream writer) {
  auto found = std::ranges::find_if(free_, [&](const auto& each) { return each.second >= size; });
  if (found == free_.end()) {
    if (!grow(size)) return std::nullopt;
    found = std::prev(free_.end());
  }
  const Range taken{found->first, size};
  // Nothing below it in this free range was taken, so no busy range starts lower and reaches in.
  for (auto at = busy_.lower_bound(taken.start); at != busy_.end() && at->first < taken.end();
       at = busy_.erase(at)) {
    for (const auto& event : at->second) driver_.stream_wait(writer, event->handle());
  }
  const Bytes rest = found->second - size;
  free_.erase(found);
  if (rest > 0) free_.emplace(taken.end(), rest);
  return taken.start;
}

void HostHeap::put(Range range, Events users) {
  if (!users.empty()) busy_.emplace(range.start, std::move(users));
  add_free(range);
}

void HostHeap::add_free(Range range) {
  if (const auto above = free_.extract(range.end())) range.size += above.mapped();
  const auto next = free_.lower_bound(range.start);
  if (next != free_.begin() && std::prev(next)->first + std::prev(next)->second == range.start) {
    std::prev(next)->second += range.size;
  } else {
    free_.emplace(range.start, range.size);
  }
}

/// Until the free range at its end has `size` bytes.
bool HostHeap::grow(Bytes size) {
  const DeviceTraits& traits = pages_.driver.traits();
  ArenaLock lock = arena_.lock();
  const Bytes room = lock->budget().room_on_host();
  const Bytes limit = lock->budget().spill_limit();
  lock.unlock();
  if (addresses_.size == 0) {
    // The limit may be raised later.
    const Bytes most = round_up(std::max(limit, 4 * traits.capacity), traits.granularity);
    const std::optional<Address> start = pages_.driver.reserve_addresses(most);
    if (!start) return false;
    addresses_ = {*start, most};
  }
  const Address end = addresses_.start + backed_;
  const auto last = free_.rbegin();
  const Bytes there = last != free_.rend() && last->first + last->second == end ? last->second : 0;
  // Large pages are faster to map, but a small limit should not be used up by one.
  const bool is_roomy = room >= 16 * HostCache::kUsualPage;
  const Bytes added = round_up(size - there, is_roomy ? HostCache::kUsualPage : traits.granularity);
  if (added > addresses_.size - backed_) return false;
  HostPages fresh = cache_.take(HostUse::offloading, added, room);
  const OnExit put_back([&] { cache_.put(std::move(fresh)); });
  if (fresh.empty()) return false;
  std::vector<Mapper::Mapping> wanted;
  for (Address at = end; const HostPage& each : fresh) {
    wanted.push_back({std::exchange(at, at + each.page->size), each.page.get()});
  }
  pages_.mapper.map(wanted);
  for (HostPage& each : std::exchange(fresh, {})) mapped_.push_back(std::move(each));
  backed_ += added;
  add_free({end, added});
  return true;
}

void HostHeap::shrink() {
  busy_.clear();
  if (free_.empty()) return;
  const auto [start, size] = *free_.rbegin();
  if (start + size != addresses_.start + backed_) return;
  const OnExit keep_the_rest([&, start = start, size = size, before = backed_] {
    free_.erase(start);
    if (const Bytes rest = size - (before - backed_)) free_.emplace(start, rest);
  });
  drop_pages_from(start);
}

void HostHeap::release_everything() {
  busy_.clear();
  free_.clear();
  driver_.attempt([&] { drop_pages_from(addresses_.start); });
}

void HostHeap::drop_pages_from(Address start) {
  while (!mapped_.empty()) {
    const Bytes size = mapped_.back().page->size;
    const Range last{addresses_.start + (backed_ - size), size};
    if (last.start < start) return;
    pages_.mapper.unmap(last);
    cache_.put(std::move(mapped_.back()));
    mapped_.pop_back();
    backed_ -= size;
  }
  if (addresses_.size > 0) pages_.mapper.free_addresses(std::exchange(addresses_, {}));
}

}  // namespace torch_pool
