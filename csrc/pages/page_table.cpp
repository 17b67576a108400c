#include "pages/page_table.h"

namespace torch_pool {

void PageTable::put(Address home, std::unique_ptr<Page> page) {
  const Page& added = *page;
  by_size_.emplace(added.size, home);
  TP_CHECK(homes_.emplace(home, Entry{std::move(page), Stamp{++changes_}}).second,
           "two pages have one home");
  if (added.place == Place::device) bytes_ += added.size;
}

Pages PageTable::take(Range range) {
  Pages taken;
  for (auto at = homes_.lower_bound(range.start); at != homes_.end() && at->first < range.end();
       at = homes_.erase(at)) {
    if (at->second.page->place == Place::device) bytes_ -= at->second.page->size;
    by_size_.erase({at->second.page->size, at->first});
    taken.push_back(std::move(at->second.page));
    ++changes_;
  }
  return taken;
}

void PageTable::move_in(PageTable& source, Address from, Address to) {
  auto entry = source.homes_.extract(from);
  const Page& page = *entry.mapped().page;
  auto by_size = source.by_size_.extract({page.size, from});
  const Bytes on_device = page.place == Place::device ? page.size : 0;
  source.bytes_ -= on_device;
  bytes_ += on_device;
  entry.key() = by_size.value().second = to;
  entry.mapped().since = Stamp{++changes_};
  by_size_.insert(std::move(by_size));
  TP_CHECK(homes_.insert(std::move(entry)).inserted, "two pages have one home");
}

Home PageTable::home_at(Address address) const {
  const auto above = homes_.upper_bound(address);
  TP_CHECK(above != homes_.begin(), "the address has no page");
  const Address start = std::prev(above)->first;
  const Page* page = std::prev(above)->second.page.get();
  TP_CHECK(address < start + page->size, "the address has no page");
  return {{start, page->size}, page->place};
}

std::vector<Home> PageTable::homes_in(Range range) const {
  std::vector<Home> found;
  for (auto at = homes_.lower_bound(range.start);
       at != homes_.end() && at->first + at->second.page->size <= range.end(); ++at) {
    found.push_back({{at->first, at->second.page->size}, at->second.page->place});
  }
  return found;
}

std::optional<Home> PageTable::last_home_in(Range range, Bytes largest) const {
  std::optional<Address> last;
  for (auto first = by_size_.begin();
       first != by_size_.end() && first->first <= std::min(largest, range.size);
       first = by_size_.lower_bound({first->first + 1, Address{}})) {
    const Bytes size = first->first;
    const auto above = by_size_.upper_bound({size, range.start + (range.size - size)});
    if (above != first && std::prev(above)->second >= last.value_or(range.start))
      last = std::prev(above)->second;
  }
  return last ? std::optional(home_at(*last)) : std::nullopt;
}

bool PageTable::is_unchanged_since(Stamp stamp, Range range) const {
  if (stamp == now()) return true;
  Address cursor = range.start;
  for (auto at = homes_.find(cursor); cursor < range.end(); ++at) {
    if (at == homes_.end() || at->first != cursor || at->second.since > stamp) return false;
    cursor = cursor + at->second.page->size;
  }
  return true;
}

Range PageTable::whole_pages_in(Range range) const {
  const Range first = home_at(range.start).range;
  const Range last = home_at(range.start + (range.size - 1)).range;
  const Address start = first.start == range.start ? range.start : first.end();
  const Address end = last.end() == range.end() ? range.end() : last.start;
  return {start, end > start ? end - start : 0};
}

void PageTable::check_invariants(std::span<const Range> backed, Bytes on_host) const {
  std::size_t homes = 0;
  for (const Range& range : backed) {
    Address cursor = range.start;
    for (; cursor < range.end(); cursor = home_at(cursor).range.end(), ++homes) {
      TP_CHECK(homes_.contains(cursor), "backed addresses do not start with a page");
    }
    TP_CHECK(cursor == range.end(), "a page sticks out into a hole");
  }
  TP_CHECK(homes == homes_.size(), "a page is lost or counted twice");
  for (const auto& [home, entry] : homes_) {
    on_host -= entry.page->place == Place::host ? entry.page->size : 0;
  }
  TP_CHECK(on_host == 0, "host bytes drifted");
}

}  // namespace torch_pool
