#pragma once

#include <set>

#include "host/page_swap.h"

namespace torch_pool {

/// Changes which live blocks are on the host and which on the device. A block on the host stays
/// usable, only slowly. See Note [Demoted pages].
///
/// Each method that swaps pages waits for the device first. Nothing may touch the blocks that move
/// until it returns. `cold` names blocks by their addresses, the coldest first.
class Demotion {
 public:
  Demotion(SharedArena& arena, PageStore& pages, StreamOrder& order, UnderLock<Planner>& planner,
           Reclaimer& reclaimer, HostCache& cache, PageSwap& swap)
      : arena_(arena),
        pages_(pages),
        order_(order),
        planner_(planner),
        reclaimer_(reclaimer),
        cache_(cache),
        swap_(swap) {}

  /// Puts the coldest blocks first.
  using Sort = std::function<void(std::vector<Address>&)>;

  // These return the bytes that they moved. All but the first do nothing during a capture.

  /// Demotes about `size` more bytes of `cold`.
  Bytes demote(std::span<const Address> cold, Bytes size, const Caller& caller);
  /// Leaves the first `size` bytes of `cold` on the host, and as little else as there is room for.
  Bytes arrange(std::span<const Address> cold, Bytes size, const Caller& caller);
  /// Demotes any blocks, but gives up no reserved page. With `is_limited`, new host pages stay
  /// within the `spill` or `offload` setting.
  Bytes demote_any(Bytes size, bool is_limited, const Caller& caller, const Sort& sort = {});
  /// As much as there is room for. With `may_leave_again`, see Note [Kept copies].
  Bytes promote_all(const Caller& caller, bool may_leave_again = false);
  /// The same, but it throws `PauseError` while the pool is paused.
  Bytes unspill(const Caller& caller);

  /// Makes the spare pages that a first `demote_any` will need, which takes far longer than the
  /// swap. The blocks may be in use meanwhile.
  void make_host_pages(Bytes size, const Sort& sort);
  /// Gives back the host pages that hold nothing. False if there were none.
  bool release_spare_host_pages(const Caller& caller);
  /// The bytes of the live block at `start` that are on the host.
  [[nodiscard]] Bytes on_host(Address start);
  /// That block, cut wherever it passes from host pages to device pages, or back.
  [[nodiscard]] std::vector<Home> stretches_of(Address start);

 private:
  using Session = PageSwap::Session;
  /// The spaces that a session takes. Other threads wait to allocate there.
  enum class Taking : std::uint8_t { all, those_on_the_host };

  /// A page, and one of the live blocks in it.
  struct UsedPage {
    Area* area = nullptr;
    Home home;
    Address anchor{};
  };
  struct Promotion {
    std::set<Address> staying{};  ///< The homes of host pages to leave alone.
    Bytes most = kUnlimited;
    bool may_borrow_headroom = true;
    bool keeps_copies = false;
  };

  /// Runs `work` once the device is idle and the spaces are this thread's, unless it cannot be.
  Bytes in_session(const Caller& caller, Taking taking,
                   const std::function<Bytes(const Session&)>& work);
  [[nodiscard]] static std::vector<Space*> spaces_for(const ArenaLock& lock, Taking taking);
  /// Waits for the device, and clears away the host pages that are idle. False during a capture.
  [[nodiscard]] bool collect_idle(const Caller& caller);
  [[nodiscard]] Bytes host_bytes() { return arena_.lock()->ledger().on_host(); }

  // To the host: demote.cpp

  /// The first pages in which every block that is in use is among `cold`, up to about `size` bytes.
  /// Host pages come on top of that, unless `counts_host_pages`. It passes over blocks that are
  /// shared with another process, or not in the session's spaces.
  [[nodiscard]] std::vector<UsedPage> coldest(const Session& session, std::span<const Address> cold,
                                              Bytes size, bool counts_host_pages);
  [[nodiscard]] std::vector<UsedPage> any_pages(const Session& session, Bytes size,
                                                const Sort& sort);
  /// Demotes those that are on the device, for as long as host pages are to be had.
  Bytes demote_pages(const Session& session, std::vector<UsedPage> cold, bool is_limited);
  /// Takes from `cold` the pages whose copies on the host are still right.
  [[nodiscard]] std::vector<Outgoing> take_unchanged(const Session& session,
                                                     std::vector<UsedPage>& cold);
  /// The first device pages, up to `most` bytes.
  [[nodiscard]] std::vector<Outgoing> ranges_of(std::vector<UsedPage> cold, Bytes most);
  /// It removes the ranges for which there are none.
  void take_host_pages(std::vector<Outgoing>& outgoing, bool is_limited);
  [[nodiscard]] std::optional<Address> map_elsewhere(Range range);

  // To the device: promote.cpp

  /// Promotes as many host pages as there is room for. They go to the cache.
  Bytes promote(const Promotion& promotion, const Caller& caller);
  [[nodiscard]] std::vector<UsedPage> host_pages(const Session& session,
                                                 const Promotion& promotion);
  void keep_copies(const Session& session, std::span<const Range> promoted);
  [[nodiscard]] bool promote_together(const Session& session, std::span<const UsedPage> pages,
                                      Miss miss, bool keeps_copies);

  SharedArena& arena_;
  PageStore& pages_;
  StreamOrder& order_;
  UnderLock<Planner>& planner_;
  Reclaimer& reclaimer_;
  HostCache& cache_;
  PageSwap& swap_;
};

}  // namespace torch_pool
