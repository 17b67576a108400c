#pragma once

#include <functional>
#include <map>

#include "driver/stream_calls.h"
#include "pages/page_store.h"

namespace torch_pool {

/// What a host page was last taken for. That says how it is counted, and when it is given back.
enum class HostUse : std::uint8_t {
  offloading,  ///< It counts against the `spill` or `offload` setting.
  pausing,     ///< No limit of the pool counts it.
};

/// A host page that has no home in the page table. It is counted for as long as this lives.
struct HostPage {
  std::unique_ptr<Page> page;
  HostUse use = HostUse::offloading;
  Grant grant{};
  /// For a spare page: the addresses that it last had, and the fingerprint of its bytes, if known.
  Address last_home{};
  std::optional<Fingerprint> contents{};
};
using HostPages = std::vector<HostPage>;

/// Keeps spare host pages between uses, because making one takes ten times as long as filling it.
/// Safe from any thread. `put` makes no driver call, and the rest must run without the pool's lock.
///
/// Each page that it hands out has a *window*: addresses of its own, for copies to and from it.
///
/// Note [Kept copies]. A page that has just been promoted still has the block's bytes. If they have
/// not changed when the block leaves again, nothing need be copied. A graph or a library can write
/// unseen, so that is decided by a fingerprint of the bytes, which the device takes both times.
class HostCache {
 public:
  static constexpr Bytes kUsualPage = 32 * kMiB;

  explicit HostCache(PageStore& pages) : pages_(pages) {}
  HostCache(const HostCache&) = delete;
  HostCache& operator=(const HostCache&) = delete;

  /// Pages that add up to `size`, or none. At most `room` bytes of them are new, or were spares of
  /// the other use. New ones have up to `largest` bytes each.
  [[nodiscard]] HostPages take(HostUse use, Bytes size, Bytes room, Bytes largest = kUsualPage);
  /// The largest spare. Its page is null if there is none.
  [[nodiscard]] HostPage take_any(HostUse use);
  void put(HostPage page);
  void put(HostPages pages);
  /// For pages that offloading had in the page table. `home` is for a single one, just promoted.
  void put(Pages pages, Address home = {});
  /// Notes what the page that was put for `home` holds, unless it has been taken since.
  void keep_copy(Range home, Fingerprint contents);
  [[nodiscard]] std::vector<Range> kept_copies();
  /// Its page is null unless the copy of `home` has those contents.
  [[nodiscard]] HostPage take_copy(Range home, Fingerprint contents);
  /// Gives the spares of one use back to the host, if `wait` says that no queued work uses them.
  /// False if it gave back none.
  bool release(HostUse use, const std::function<bool()>& wait = [] { return true; });

  [[nodiscard]] Bytes spare_bytes(HostUse use) const { return spare_bytes_.at(index_of(use)); }
  /// Spare or not.
  [[nodiscard]] Bytes bytes_for_pausing() const { return for_pausing_; }

 private:
  using Spares = std::multimap<std::pair<HostUse, Bytes>, HostPage>;

  static std::size_t index_of(HostUse use) { return static_cast<std::size_t>(use); }
  [[nodiscard]] HostPage counted(std::unique_ptr<Page> page, HostUse use);
  /// The largest that is no larger than `size`. Its page is null if there is none.
  [[nodiscard]] HostPage take_spare(HostUse use, Bytes size);
  void forget_copies_of(Range home);
  // These need the lock.
  [[nodiscard]] Spares::iterator last_at(Range home);
  [[nodiscard]] HostPage extract(Spares::iterator spare);

  PageStore& pages_;
  std::atomic<Bytes> for_pausing_{0};
  std::array<std::atomic<Bytes>, 2> spare_bytes_{};
  SpinLock mutex_;
  Spares spare_;
};

}  // namespace torch_pool
