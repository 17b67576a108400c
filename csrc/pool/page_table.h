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
  [[nodiscard]] Range home_at(Address address) const;
  [[nodiscard]] PageHandle handle_at(Address home) const { return homes_.at(home)->handle; }

  [[nodiscard]] Bytes stale_bytes() const { return stale_bytes_; }
  [[nodiscard]] Bytes retired_bytes() const;

  /// Checks the table against the ranges that the heaps believe are backed.
  void check_invariants(std::span<const Range> backed) const;

 private:
  struct Page {
    PageHandle handle{};
    Bytes size = 0;
    std::vector<Address> stale;
  };
  using Pages = std::vector<std::unique_ptr<Page>>;

  [[nodiscard]] bool create_and_map(std::span<const Placement> placements, Pages& fresh);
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
  Pages retired_;
};

}  // namespace torch_pool
