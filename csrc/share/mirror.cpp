#include "share/mirror.h"

#include <bit>

#include "base/process.h"

namespace torch_pool {
namespace {

/// A window covers whole steps of this size, so that a block's neighbours find their pages in it.
Bytes window_step(const DeviceTraits& traits) {
  constexpr Bytes kStepsPerDevice = 4;
  const bool has_plenty = addresses_left_to_process() == kUnlimited;
  return has_plenty ? std::max(kGiB, std::bit_floor(traits.capacity / kStepsPerDevice)) : kGiB;
}

Range range_of(std::span<const SharedPage> pages) {
  return {pages.front().home.start, pages.back().home.end() - pages.front().home.start};
}

/// The entries of a map by start whose `page` overlaps `range`.
template <typename Map>
auto overlapping(Map& pages, Range range) {
  auto first = pages.lower_bound(range.start);
  if (first != pages.begin() && std::prev(first)->second.page.home.overlaps(range)) --first;
  return std::ranges::subrange(first, pages.lower_bound(range.end()));
}

}  // namespace

/// A page that is mapped in a window.
struct Mirror::Imported {
  SharedPage page;
  PageHandle handle{};
  bool is_wanted = false;  ///< It can be used, and has not been recalled.
  std::uint64_t last_close = 0;
};

/// Addresses of this process that stand for a range of the sender's.
struct Mirror::Window {
  [[nodiscard]] Range here(Range range) const {
    return {start + (range.start - in_sender.start), range.size};
  }
  [[nodiscard]] bool is_used(Range range) const {
    return std::ranges::any_of(views, [&](const Range& view) { return view.overlaps(range); });
  }

  Range in_sender;
  Address start{};
  std::map<Address, Imported> pages{};  ///< By their addresses in the sender.
  std::vector<Range> views{};
};

Mirror::Mirror(Pool& pool) : pool_(pool), driver_(pool.driver()) {}
Mirror::~Mirror() = default;

bool Mirror::is_empty() const { return windows_.empty() && spare_.empty() && unwanted_.empty(); }

Mirror::View Mirror::open(std::span<const SharedPage> pages) {
  const Range range = range_of(pages);
  const auto found = std::ranges::find_if(windows_, [&](Window& window) {
    return window.in_sender.contains(range) && make_way(window, pages);
  });
  Window& window = found != windows_.end() ? *found : add_window(range);
  window.views.push_back(range);
  ++open_views_;
  return {&window, range};
}

/// Unmaps the pages that the sender has since replaced. False if one of them must stay for now.
bool Mirror::make_way(Window& window, std::span<const SharedPage> pages) {
  const auto found = overlapping(window.pages, range_of(pages));
  bool is_clear = true;
  for (auto at = found.begin(); at != found.end();) {
    Imported& known = at->second;
    const auto same = std::ranges::lower_bound(pages, at->first, {},
                                               [](const auto& page) { return page.home.start; });
    const bool stays = known.is_wanted && same != pages.end() && *same == known.page;
    const bool is_gone = !stays && try_unmap(window, known);
    known.is_wanted = stays;
    is_clear = is_clear && (stays || is_gone);
    at = is_gone ? window.pages.erase(at) : std::next(at);
  }
  needs_tidying_ = needs_tidying_ || !is_clear || !unwanted_.empty();
  return is_clear;
}

Mirror::Window& Mirror::add_window(Range in_sender) {
  const Bytes step = window_step(driver_.traits());
  const Address start{round_down(raw(in_sender.start), step)};
  const Range wide{start, round_up(in_sender.end() - start, step)};
  for (const Range& range : {wide, in_sender}) {
    if (const std::optional<Address> here = driver_.reserve_addresses(range.size)) {
      return windows_.emplace_back(range, *here);
    }
  }
  throw Error("this process has no addresses left; raise `ulimit -v`");
}

std::vector<SharedPage> Mirror::map_known(const View& view, std::span<const SharedPage> pages) {
  Window& window = *view.window;
  const auto is_there = [&](const SharedPage& page) {
    const auto found = window.pages.find(page.home.start);
    if (found != window.pages.end() && !found->second.is_wanted) {
      throw Error("one of its pages was released, or could not be mapped");
    }
    return found != window.pages.end();
  };
  std::set<PageName> elsewhere;
  for (const SharedPage& page : pages) {
    if (!is_there(page) && !spare_.contains(page.name)) elsewhere.insert(page.name);
  }
  if (!elsewhere.empty()) take_from_old_homes(elsewhere);
  std::vector<SharedPage> unknown;
  for (const SharedPage& page : pages) {
    if (is_there(page)) continue;
    spare_.contains(page.name) ? map_spare(window, page) : unknown.push_back(page);
  }
  return unknown;
}

void Mirror::take_from_old_homes(const std::set<PageName>& names) {
  for (Window& window : windows_) {
    for (auto at = window.pages.begin(); at != window.pages.end();) {
      Imported& known = at->second;
      const bool is_gone = names.contains(known.page.name) && try_unmap(window, known);
      at = is_gone ? window.pages.erase(at) : std::next(at);
    }
  }
}

void Mirror::map_spare(Window& window, const SharedPage& page) {
  const Range range = window.here(page.home);
  const auto spare = spare_.find(page.name);
  driver_.map(range, spare->second);
  Imported& imported = window.pages[page.home.start] = {page, spare->second};
  spare_.erase(spare);
  pool_.add_guest(range);
  imported.is_wanted = true;
}

void Mirror::import(const SharedPage& page, const Descriptor& descriptor) {
  spare_.emplace(page.name, driver_.import_page(descriptor, page.home.size));
}

Address Mirror::start_of(const View& view) { return view.window->here(view.in_sender).start; }

void Mirror::close(const View& view) {
  Window& window = *view.window;
  window.views.erase(std::ranges::find(window.views, view.in_sender));
  --open_views_;
  ++closes_;
  for (auto& [start, page] : overlapping(window.pages, view.in_sender)) {
    page.last_close = closes_;
    needs_tidying_ = needs_tidying_ || !page.is_wanted;
  }
  needs_tidying_ = needs_tidying_ || all_recalled_ || window.pages.empty();
}

void Mirror::recall(const std::set<PageName>& names) {
  for (Window& window : windows_) {
    for (auto& [start, known] : window.pages) {
      if (names.contains(known.page.name)) known.is_wanted = false;
    }
  }
  std::erase_if(spare_, [&](const auto& entry) {
    if (names.contains(entry.first)) unwanted_.push_back(entry.second);
    return names.contains(entry.first);
  });
  needs_tidying_ = true;
}

void Mirror::recall_all() { all_recalled_ = needs_tidying_ = true; }

bool Mirror::tidy() {
  if (!std::exchange(needs_tidying_, false)) return true;
  std::erase_if(windows_, [&](Window& window) {
    for (auto at = window.pages.begin(); at != window.pages.end();) {
      Imported& known = at->second;
      const bool stays = (known.is_wanted && !all_recalled_) || window.is_used(known.page.home);
      const bool is_gone = !stays && try_unmap(window, known);
      needs_tidying_ = needs_tidying_ || (!stays && !is_gone);
      at = is_gone ? window.pages.erase(at) : std::next(at);
    }
    if (!window.pages.empty() || !window.views.empty()) return false;
    if (driver_.attempt([&] { driver_.free_addresses(window.here(window.in_sender)); }))
      return true;
    needs_tidying_ = true;
    return false;
  });
  release_unwanted();
  return !needs_tidying_;
}

/// If this succeeds, the caller must take the page out of its window.
bool Mirror::try_unmap(const Window& window, Imported& page) {
  if (page.last_close > waited_for_ || window.is_used(page.page.home)) return false;
  const Range range = window.here(page.page.home);
  pool_.remove_guest(range);
  if (!driver_.attempt([&] { driver_.unmap(range); })) {
    page.is_wanted = false;
    needs_tidying_ = true;
    return false;
  }
  if (page.is_wanted) {
    spare_.emplace(page.page.name, page.handle);
  } else {
    unwanted_.push_back(page.handle);
  }
  return true;
}

void Mirror::release_unwanted() {
  if (all_recalled_) {
    for (const auto& [name, handle] : std::exchange(spare_, {})) unwanted_.push_back(handle);
  }
  std::erase_if(unwanted_, [&](PageHandle handle) {
    return driver_.attempt([&] { driver_.release_page(handle); });
  });
  needs_tidying_ = needs_tidying_ || !unwanted_.empty();
}

}  // namespace torch_pool
