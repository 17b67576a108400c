#pragma once

#include <functional>
#include <map>

#include "pages/page_supply.h"

namespace torch_pool {

/// A host page that has no home in the page table. It counts as kept for as long as this lives.
struct HostPage {
  std::unique_ptr<Page> page;
  Grant grant;
};
using HostPages = std::vector<HostPage>;

/// Keeps host pages between uses, because making one takes ten times as long as filling it. Safe
/// from any thread, without the pool's lock.
///
/// Each page that it hands out has a *window*: addresses of its own, for copies to and from it.
class HostShelf {
 public:
  static constexpr Bytes kUsualPage = 32 * kMiB;

  /// `kept` counts the pages that are on the shelf or were taken from it. It must outlive them.
  HostShelf(PageSupply& supply, Mapper& mapper, Bytes granularity, std::atomic<Bytes>& kept)
      : supply_(supply), mapper_(mapper), granularity_(granularity), kept_(kept) {}
  HostShelf(const HostShelf&) = delete;
  HostShelf& operator=(const HostShelf&) = delete;

  /// Pages that add up to `size`, or none. It makes at most `room` bytes of new ones, of up to
  /// `largest` each.
  [[nodiscard]] HostPages take(Bytes size, Bytes room, Bytes largest = kUsualPage);
  /// The largest on the shelf. Its page is null if there is none.
  [[nodiscard]] HostPage take_any();
  /// These make no driver call.
  void put(HostPage page);
  void put(HostPages pages);
  void put(Pages pages);
  /// Gives the shelf's pages back to the host, if `wait` says that no queued work uses them. False
  /// if it gave back none.
  bool release(const std::function<bool()>& wait = [] { return true; });
  [[nodiscard]] Bytes size() const { return size_; }

 private:
  /// The largest that is no larger than `size`. Its page is null if there is none.
  [[nodiscard]] HostPage take_spare(Bytes size);

  PageSupply& supply_;
  Mapper& mapper_;
  Bytes granularity_;
  std::atomic<Bytes>& kept_;
  std::atomic<Bytes> size_{0};
  SpinLock mutex_;
  std::multimap<Bytes, HostPage> spare_;
};

}  // namespace torch_pool
