#pragma once

#include <list>
#include <map>
#include <set>
#include <span>
#include <vector>

#include "pool/pool.h"

namespace torch_pool {

/// One sender's pages in this process, laid out as they are in the sender. Not thread-safe.
///
/// Importing a page costs as much as copying hundreds of MiB. So a page stays mapped after its last
/// tensor is gone, and the next tensor in it opens with no driver call. That holds no memory that
/// the sender does not hold too, because the sender recalls each page that it releases. When the
/// sender moves a page, it moves here too, and is not imported again.
class Mirror {
 public:
  struct Window;
  /// The memory of one shared block.
  struct View {
    Window* window = nullptr;
    Range in_sender;
  };

  /// `pool` must outlive it.
  explicit Mirror(Pool& pool);
  Mirror(const Mirror&) = delete;
  Mirror& operator=(const Mirror&) = delete;
  ~Mirror();

  /// Finds addresses for these pages, which lie in a row. Call `close` even if importing fails.
  [[nodiscard]] View open(std::span<const SharedPage> pages);
  /// Maps those of a view's pages that this process has, and returns the others.
  [[nodiscard]] std::vector<SharedPage> map_known(const View& view,
                                                  std::span<const SharedPage> pages);
  /// Makes a page known.
  void import(const SharedPage& page, const Descriptor& descriptor);
  [[nodiscard]] static Address start_of(const View& view);
  /// Work that is queued already may go on using the pages.
  void close(const View& view);
  [[nodiscard]] std::size_t open_views() const { return open_views_; }

  /// These pages go at the first `tidy` at which nothing can use them.
  void recall(const std::set<PageName>& names);
  void recall_all();
  /// Unmaps the recalled pages that are idle. False if some that no view uses are left.
  bool tidy();

  /// Counts the views that were closed.
  [[nodiscard]] std::uint64_t closes() const { return closes_; }
  /// The device has finished all work that was queued when `closes` gave this number.
  void note_wait(std::uint64_t closes) { waited_for_ = std::max(waited_for_, closes); }
  [[nodiscard]] bool is_empty() const;

 private:
  struct Imported;

  [[nodiscard]] bool make_way(Window& window, std::span<const SharedPage> pages);
  [[nodiscard]] Window& add_window(Range in_sender);
  void take_from_old_homes(const std::set<PageName>& names);
  void map_spare(Window& window, const SharedPage& page);
  [[nodiscard]] bool try_unmap(const Window& window, Imported& page);
  void release_unwanted();

  Pool& pool_;
  Driver& driver_;
  std::list<Window> windows_;
  /// Pages with no mapping. A handle has at most one, because of Note [Map before granting].
  std::multimap<PageName, PageHandle> spare_;
  std::vector<PageHandle> unwanted_;
  std::size_t open_views_ = 0;
  std::uint64_t closes_ = 0;
  std::uint64_t waited_for_ = 0;
  bool needs_tidying_ = false;
  bool all_recalled_ = false;
};

}  // namespace torch_pool
