#pragma once

#include <array>
#include <atomic>
#include <map>
#include <mutex>
#include <span>

#include "ledger/activity.h"
#include "pages/page.h"

namespace torch_pool {

/// Maps and unmaps pages, and knows every mapping. Safe from any thread.
///
/// Note [Stale mappings]. When a page moves, its old mapping stays, because queued kernels may
/// still use that address and unmapping does not wait for them. Callers see to it that a range is
/// idle before they ask for anything that unmaps it.
///
/// Note [Map before granting]. CUDA registers a page for RDMA when it is mapped, and undoes that
/// when that mapping goes. A grant of access that comes next registers the page again, but CUDA
/// forgets that it has, and refuses ever to map the page again. So no mapping of a page goes
/// between its latest `map` and a grant.
class Mapper {
 public:
  Mapper(PageCalls& driver, ActivityLog& activity)
      : driver_(driver), activity_(activity), devices_{driver.traits().ordinal} {}

  struct Mapping {
    Address start{};
    Page* page = nullptr;
  };

  /// Maps the pages in place of whatever is mapped there, for this device and its peers.
  void map(std::span<const Mapping> wanted);
  void map(Address start, Page& page) { map(std::array{Mapping{start, &page}}); }
  /// Removes each mapping that overlaps `range`.
  void unmap(Range range);
  /// Its window goes too.
  void unmap_everywhere(Page& page);
  /// Maps a host page at its window, unless it is there. False if no addresses are left.
  [[nodiscard]] bool open_window(Page& page);
  /// Unmaps addresses that no heap has, and gives them back. A failure only leaves them taken.
  void free_addresses(Range range);

  /// Lets another device use every mapping, now and later.
  void add_peer(int device);
  /// Gives the same access to another process's pages, which the caller has mapped.
  void add_guest(Range range);
  void remove_guest(Range range);

  /// These two throw `Error` unless a page is mapped at `start`.
  [[nodiscard]] PageName name_page_at(Address start);
  [[nodiscard]] Descriptor export_page_at(Address start);
  /// Null unless a page is mapped at `start`.
  [[nodiscard]] const Page* page_at(Address start);
  /// A device page counts once for each of its mappings. Never waits.
  [[nodiscard]] Bytes mapped_bytes() const { return mapped_bytes_; }

 private:
  [[nodiscard]] Page& shared_page_at(Address start);
  void map_one(Address start, Page& page);
  void grant_to_peer(Range range, Page& page, int device);
  void unmap_overlapping(Range range);
  void unmap_one(Address start, Page& page);

  PageCalls& driver_;
  ActivityLog& activity_;
  std::atomic<Bytes> mapped_bytes_{0};
  /// Held across the calls that map and unmap, which the driver runs one at a time anyway. Neither
  /// a hit, a free nor the statistics wait for it.
  std::mutex mutex_;
  std::map<Address, Page*> mappings_;
  std::map<Address, Bytes> guests_;
  std::vector<int> devices_;
};

}  // namespace torch_pool
