#include "share/mirror.h"

#include <set>

namespace torch_pool {
namespace {

/// A window covers whole steps of this size, so that a block's neighbours find their pages in it.
constexpr Bytes kWindowStep = kGiB;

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

/// It remembers how far the import got, so that dropping it undoes exactly that.
struct Mirror::Imported {
  SharedPage page;
  PageHandle handle{};
  bool is_mapped = false;
  bool is_wanted = false;  ///< It was imported whole, and has not been recalled.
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

bool Mirror::is_empty() const { return windows_.empty(); }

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

/// Drops the pages that the sender has since replaced. False if one of them must stay for now.
bool Mirror::make_way(Window& window, std::span<const SharedPage> pages) {
  const auto found = overlapping(window.pages, range_of(pages));
  bool is_clear = true;
  for (auto at = found.begin(); at != found.end();) {
    Imported& known = at->second;
    const auto same = std::ranges::lower_bound(pages, at->first, {},
                                               [](const auto& page) { return page.home.start; });
    known.is_wanted = known.is_wanted && same != pages.end() && *same == known.page;
    const bool is_gone = !known.is_wanted && try_drop(window, known);
    is_clear = is_clear && (known.is_wanted || is_gone);
    at = is_gone ? window.pages.erase(at) : std::next(at);
  }
  needs_tidying_ = needs_tidying_ || !is_clear;
  return is_clear;
}

Mirror::Window& Mirror::add_window(Range in_sender) {
  const Address start{round_down(raw(in_sender.start), kWindowStep)};
  const Range wide{start, round_up(in_sender.end() - start, kWindowStep)};
  for (const Range& range : {wide, in_sender}) {
    if (const std::optional<Address> here = driver_.reserve_addresses(range.size)) {
      return windows_.emplace_back(range, *here);
    }
  }
  throw Error("this process has no addresses left; raise `ulimit -v`");
}

bool Mirror::has(const View& view, const SharedPage& page) {
  return view.window->pages.contains(page.home.start);
}

void Mirror::import(const View& view, const SharedPage& page, const Descriptor& descriptor) {
  const Range range = view.window->here(page.home);
  const PageHandle handle = driver_.import_page(descriptor, range.size);
  Imported& imported = view.window->pages[page.home.start] = {page, handle};
  try {
    driver_.map(range, handle);
    imported.is_mapped = true;
    pool_.add_guest(range);
  } catch (const DriverError&) {
    needs_tidying_ = true;
    throw;
  }
  imported.is_wanted = true;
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

void Mirror::recall(std::span<const PageName> names) {
  const std::set<PageName> recalled(names.begin(), names.end());
  for (Window& window : windows_) {
    for (auto& [start, known] : window.pages) {
      if (recalled.contains(known.page.name)) known.is_wanted = false;
    }
  }
  needs_tidying_ = true;
}

bool Mirror::uses_any(std::span<const PageName> names) const {
  const std::set<PageName> named(names.begin(), names.end());
  return std::ranges::any_of(windows_, [&](const Window& window) {
    return std::ranges::any_of(window.pages, [&](const auto& entry) {
      return named.contains(entry.second.page.name) && window.is_used(entry.second.page.home);
    });
  });
}

void Mirror::recall_all() { all_recalled_ = needs_tidying_ = true; }

bool Mirror::tidy() {
  if (!std::exchange(needs_tidying_, false)) return true;
  std::erase_if(windows_, [&](Window& window) {
    for (auto at = window.pages.begin(); at != window.pages.end();) {
      Imported& known = at->second;
      const bool stays = (known.is_wanted && !all_recalled_) || window.is_used(known.page.home);
      const bool is_gone = !stays && try_drop(window, known);
      needs_tidying_ = needs_tidying_ || (!stays && !is_gone);
      at = is_gone ? window.pages.erase(at) : std::next(at);
    }
    if (!window.pages.empty() || !window.views.empty()) return false;
    if (driver_.attempt([&] { driver_.free_addresses(window.here(window.in_sender)); }))
      return true;
    needs_tidying_ = true;
    return false;
  });
  return !needs_tidying_;
}

bool Mirror::try_drop(const Window& window, Imported& page) {
  if (page.last_close > waited_for_ || window.is_used(page.page.home)) return false;
  const Range range = window.here(page.page.home);
  page.is_wanted = false;
  pool_.remove_guest(range);
  return driver_.attempt([&] {
    if (page.is_mapped) driver_.unmap(range);
    page.is_mapped = false;
    driver_.release_page(page.handle);
  });
}

}  // namespace torch_pool
