#pragma once

#include "features/migration.h"
#include "features/stash.h"
#include "growth/grower.h"

namespace torch_pool {

/// Device pages in a row, on their way to the host.
struct Departure {
  Area* area = nullptr;
  Range range;
  Address anchor{};                ///< A block that was live in or near it.
  Bytes largest_page = 0;          ///< Of the host pages that are made for it.
  HostPages host_pages{};          ///< They tile `range`, if there are any.
  std::vector<HostCopy> copies{};  ///< By address. Empty if the contents do not matter.

  /// Gives it host pages from `shelf`, with a copy into each. False if there are too few.
  [[nodiscard]] bool take_pages(HostShelf& shelf, Bytes room);
};

/// Adds a device page that lies above the others to the last departure, or to a new one. `whole`
/// is about the size of the whole move.
void add_to_departures(std::vector<Departure>& departures, Area& area, Range home, Address anchor,
                       Bytes whole);

/// The one way between the device and the host: it swaps the pages under addresses that blocks go
/// on using. Pausing, unspilling and offloading differ only in the books that they keep.
///
/// A swap is neither atomic nor in stream order. So the caller has its turn, has waited for the
/// device, and knows that nothing touches the addresses meanwhile. The calls that map and release
/// take about as long as the copies, so the two overlap.
class Mover {
 public:
  /// Under the lock, with a batch for the device pages that are to be released.
  using Adopt = std::function<void(Departure&, PageSupply::Batch&)>;

  struct Demotion {
    Adopt adopt;
    /// Without the lock, before a departure's swap. False to stop there.
    std::function<bool(const Departure&)> prepare = [](const Departure&) { return true; };
    /// Whether to go on with addresses that lead nowhere, if host pages cannot be mapped there.
    bool may_leave_unmapped = false;
  };

  Mover(Arena& arena, PageStore& pages, StreamCalls& driver, Grower& grower)
      : arena_(arena), pages_(pages), driver_(driver), grower_(grower) {}

  /// Copies each departure to the host, and maps its host pages in place of its device pages. Those
  /// that `adopt` does not hear of stay as they were.
  void demote(const Migrations::Turn& turn, std::span<Departure> departures, const Demotion& how);

  /// Puts device pages and contents under all of the slots or, if it returns false or throws, under
  /// none. `copies` are by address, and `steps` needs no `fill` or `wait_for_copies`.
  [[nodiscard]] bool promote(const Migrations::Turn& turn, Miss& miss, std::span<const Slot> slots,
                             std::span<const HostCopy> copies, Grower::Steps steps);

 private:
  [[nodiscard]] Events queue_copies(const Migrations::Turn& turn,
                                    std::span<const Departure> departures);
  /// False if the driver refuses.
  [[nodiscard]] bool map_in_place(std::span<const HostCopy> copies);
  void map_device_pages_again(Range range);

  Arena& arena_;
  PageStore& pages_;
  StreamCalls& driver_;
  Grower& grower_;
};

}  // namespace torch_pool
