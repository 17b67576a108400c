#pragma once

#include <map>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "driver/driver.h"
#include "pool/stats.h"

namespace torch_pool {

/// One page to put under `to`: the idle page that is at `from`, or else a new one.
struct Placement {
  Range to;
  std::optional<Address> from;
  Place place = Place::device;  ///< Of a new page.
};

struct Home {
  Range range;
  Place place = Place::device;
};

/// The ranges that placements fill, with neighbours joined.
std::vector<Range> stretches_of(std::span<const Placement> placements);

/// Owns a device's pages, and knows where each is mapped. Not thread-safe.
///
/// Note [Stale mappings]. Each page has one home. When it moves, its old mapping stays, because
/// queued kernels may still use that address and unmapping does not wait for them. Callers see to
/// it that a range is idle before they ask for anything that unmaps it.
class PageTable {
 public:
  PageTable(Driver& driver, Activity& activity)
      : driver_(driver), activity_(activity), devices_{driver.traits().ordinal} {}
  PageTable(const PageTable&) = delete;
  PageTable& operator=(const PageTable&) = delete;

  /// Carries out all of `placements`, which are in order of address, or none: if the device is full
  /// it returns false, and if a call fails it throws.
  [[nodiscard]] bool place(std::span<const Placement> placements);

  /// Moves the pages from `source` on under `home`, and releases the page that was there. Both
  /// must be idle. It fails as `place` does.
  [[nodiscard]] bool replace(Range home, Address source);

  /// Gives up the pages whose homes lie in `range`. `release_retired` returns them to the device.
  void retire(Range range);
  /// A page that the driver does not take back now is tried again by the next call.
  void release_retired();

  void unmap_stale(Range range);

  /// Lets another device use every page, wherever it is now or moves later.
  void grant_to(int device);
  [[nodiscard]] std::span<const int> devices() const { return devices_; }

  /// The part of `range` that whole pages cover. All of `range` must be backed.
  [[nodiscard]] Range whole_pages_in(Range range) const;
  /// The home that contains `address`, which must be backed.
  [[nodiscard]] Home home_at(Address address) const;
  /// The homes that lie wholly in `range`, by address.
  [[nodiscard]] std::vector<Home> homes_in(Range range) const;
  [[nodiscard]] PageHandle handle_at(Address home) const { return homes_.at(home)->handle; }

  [[nodiscard]] Bytes stale_bytes() const { return stale_bytes_; }
  [[nodiscard]] Bytes retired_bytes(Place place = Place::device) const;

  /// Checks the table against the ranges that the pool believes have pages.
  void check_invariants(std::span<const Range> backed, Bytes on_host) const;

 private:
  struct Page {
    PageHandle handle{};
    Bytes size = 0;
    Place place = Place::device;
    std::vector<Address> stale;
  };
  using Pages = std::vector<std::unique_ptr<Page>>;

  [[nodiscard]] bool create_and_map(std::span<const Placement> placements, Pages& fresh);
  [[nodiscard]] std::optional<PageHandle> create(const Placement& placement);
  void commit(std::span<const Placement> placements, Pages& fresh);
  void add_stale(Address address, Page& page);
  void forget_stale(Address address);
  void unmap(Address address, const Page& page);

  Driver& driver_;
  Activity& activity_;
  std::vector<int> devices_;
  std::map<Address, std::unique_ptr<Page>> homes_;
  std::map<Address, Page*> stale_;
  Bytes stale_bytes_ = 0;
  Bytes host_credit_ = 0;  ///< May be created without asking the host how much it has.
  Pages retired_;
};

}  // namespace torch_pool
