#pragma once

#include "growth/grower.h"
#include "growth/reclaimer.h"
#include "host/host_copy.h"

namespace torch_pool {

/// Device pages in a row, on their way to the host.
struct Outgoing {
  Area* area = nullptr;
  Range range;
  Address anchor{};                ///< A block that was live in or near it.
  Bytes largest_page = 0;          ///< Of the host pages that are made for it.
  HostPages host_pages{};          ///< They tile `range`, if there are any.
  std::vector<HostCopy> copies{};  ///< By address. Empty if the contents do not matter.
  bool is_copied = false;          ///< The host pages have the contents already.

  /// Gives it host pages, with a copy into each. False if there are too few.
  [[nodiscard]] bool take_pages(HostCache& cache, HostUse use, Bytes room);
};

/// Adds a device page that lies above the others to the last range, or to a new one. `whole` is
/// about the size of all that will leave.
void add_outgoing(std::vector<Outgoing>& outgoing, Area& area, Range home, Address anchor,
                  Bytes whole);

/// The one way between the device and the host: it swaps the pages under addresses that blocks go
/// on using. Pausing, unspilling and offloading differ only in what they do with the pages.
///
/// A swap is neither atomic nor in stream order. So the caller has a session, has waited for the
/// device, and knows that nothing touches the addresses meanwhile. The calls that map and release
/// take about as long as the copies, so the two overlap.
class PageSwap {
 public:
  /// One thread's sole right to swap the pages of some spaces. There is one at a time. While it
  /// lasts, other threads leave those pages alone and wait to allocate there. Frees go on.
  class Session {
   public:
    using Choose = std::function<std::vector<Space*>(const ArenaLock&)>;

    /// Waits for the session before it. `choose` may throw.
    Session(PageSwap& swap, const Choose& choose);
    Session(const Session&) = delete;
    Session& operator=(const Session&) = delete;
    /// Unless `finish` was called, each space becomes what it was.
    ~Session();

    [[nodiscard]] const std::vector<Space*>& spaces() const { return spaces_; }
    [[nodiscard]] bool has(const Space& space) const {
      return std::ranges::count(spaces_, &space) > 0;
    }
    void finish(const ArenaLock& lock, Presence presence);

   private:
    PageSwap& swap_;
    std::optional<Transit::Ticket> ticket_;
    std::vector<Space*> spaces_;
    std::optional<Presence> before_;
  };

  /// What differs between the callers of `to_host`.
  struct Steps {
    /// Takes over a range's pages. It adds the device pages that should be released to the batch.
    std::function<void(const ArenaLock&, Outgoing&, PageSupply::Batch&)> adopt;
    /// Runs before a range is swapped. False to stop there.
    std::function<bool(const Outgoing&)> prepare = [](const Outgoing&) { return true; };
    /// Whether to go on with addresses that lead nowhere, if host pages cannot be mapped there.
    bool may_leave_unmapped = false;
  };

  PageSwap(SharedArena& arena, PageStore& pages, StreamOrder& order, Grower& grower,
           Reclaimer& reclaimer)
      : arena_(arena), pages_(pages), order_(order), grower_(grower), reclaimer_(reclaimer) {}
  PageSwap(const PageSwap&) = delete;
  PageSwap& operator=(const PageSwap&) = delete;
  ~PageSwap();

  [[nodiscard]] bool is_busy(const ArenaLock& lock) { return is_busy_(lock); }
  /// Waits for all queued work. False, at once, during a capture.
  [[nodiscard]] bool wait_for_device(Stream current);
  /// The same, but during a capture it throws a `PauseError` that names `verb`.
  void wait_for_device_to(const std::string& verb, Stream current);

  /// Copies each range to the host, and maps its host pages in place of its device pages. Those
  /// that `adopt` does not hear of stay as they were.
  void to_host(const Session& session, std::span<Outgoing> outgoing, const Steps& steps);
  /// Puts device pages and contents under all of the slots or, if it returns false or throws, under
  /// none. `copies` are by address, and `steps` needs no `fill` or `wait_for_copies`.
  [[nodiscard]] bool to_device(const Session& session, Miss& miss, std::span<const Slot> slots,
                               std::span<const HostCopy> copies, Grower::Steps steps);
  /// Of each range, or none if the driver fails.
  [[nodiscard]] std::vector<Fingerprint> fingerprints(const Session& session,
                                                      std::span<const Range> ranges);
  /// A need for `size` bytes of device pages, to pass to `to_device`.
  [[nodiscard]] static Miss miss_for(const ArenaLock& lock, Bytes size, const Caller& caller);

 private:
  [[nodiscard]] Stream copy_stream();
  void wait_for_copies();
  [[nodiscard]] Events queue_copies(std::span<const Outgoing> outgoing);
  /// False if the driver refuses.
  [[nodiscard]] bool map_in_place(std::span<const HostCopy> copies);

  SharedArena& arena_;
  PageStore& pages_;
  StreamOrder& order_;
  Grower& grower_;
  Reclaimer& reclaimer_;
  UnderLock<bool> is_busy_;
  std::optional<Stream> stream_;  ///< Only the thread that has the session uses it.
};

/// The mappings that would put the pages of `range` at `start`.
[[nodiscard]] std::vector<Mapper::Mapping> mappings_of(const ArenaLock& lock, Range range,
                                                       Address start);

}  // namespace torch_pool
