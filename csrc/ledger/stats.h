#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <map>
#include <utility>

#include "base/units.h"
#include "ledger/activity.h"

namespace torch_pool {

/// Names a private pool. PyTorch chooses the numbers.
using PoolId = std::pair<unsigned long long, unsigned long long>;
inline constexpr PoolId kMainPool{0, 0};
/// The first number of the spaces that the pool names itself: one for spills, then the regions.
inline constexpr unsigned long long kOwnPools = 1ULL << 62U;
inline constexpr PoolId kSpillPool{kOwnPools, 0};
inline constexpr PoolId kProcessPool{kOwnPools + 1, 0};

/// Small requests live apart, so that they do not pin large pages.
enum class SizeClass : std::uint8_t { small, large };
inline constexpr Bytes kLargestSmallRequest = kMiB;

constexpr SizeClass size_class_of(Bytes size) {
  return size <= kLargestSmallRequest ? SizeClass::small : SizeClass::large;
}

/// A quantity with its peak and its running totals.
///
/// Users reset the peak and the totals whenever they like, so the pool bases no decision on them.
struct Tally {
  std::uint64_t current = 0;
  std::uint64_t peak = 0;
  std::uint64_t ever_added = 0;
  std::uint64_t added_at_reset = 0;
  std::uint64_t removed_at_reset = 0;

  void add(std::uint64_t amount) {
    current += amount;
    ever_added += amount;
    // A hit adds to ten of these, and a branch that is seldom taken costs less than a store.
    if (current > peak) [[unlikely]] {
      peak = current;  // NOLINT(readability-use-std-min-max)
    }
  }
  void remove(std::uint64_t amount) { current -= amount; }
  void set(std::uint64_t value) {
    value > current ? add(value - current) : remove(current - value);
  }

  [[nodiscard]] std::uint64_t ever_removed() const { return ever_added - current; }
  /// The totals since they were last reset.
  [[nodiscard]] std::uint64_t added() const { return ever_added - added_at_reset; }
  [[nodiscard]] std::uint64_t removed() const { return ever_removed() - removed_at_reset; }

  void reset_peak() { peak = current; }
  void reset_totals() {
    added_at_reset = ever_added;
    removed_at_reset = ever_removed();
  }
};

/// A tally for everything, and one for each size class.
struct ClassTally {
  Tally all;
  std::array<Tally, 2> by_class;

  [[nodiscard]] Tally& of(SizeClass kind) { return by_class[static_cast<std::size_t>(kind)]; }
  [[nodiscard]] const Tally& of(SizeClass kind) const {
    return by_class[static_cast<std::size_t>(kind)];
  }

  void add(SizeClass kind, std::uint64_t amount) {
    all.add(amount);
    of(kind).add(amount);
  }
  void remove(SizeClass kind, std::uint64_t amount) {
    all.remove(amount);
    of(kind).remove(amount);
  }
  void set(std::uint64_t small, std::uint64_t large) {
    all.set(small + large);
    of(SizeClass::small).set(small);
    of(SizeClass::large).set(large);
  }
};

/// "Live" blocks are handed out. "Active" ones are live or pending.
struct Stats {
  ClassTally live_blocks;
  ClassTally live_bytes;
  ClassTally active_blocks;
  ClassTally active_bytes;
  ClassTally requested_bytes;  ///< Of active blocks, before rounding.
  ClassTally held_bytes;       ///< On the device.
  ClassTally segments;         ///< Plain ones only.
  ClassTally split_blocks;     ///< Free parts of plain segments. Sampled when read.
  ClassTally split_bytes;
  Tally pending_bytes;
  Tally stranded_bytes;  ///< Free, in a page or segment that is partly used. Sampled.
  Tally host_page_bytes;
  Tally spilled_bytes;          ///< Host pages that new blocks got, and use. Sampled.
  Tally paused_bytes;           ///< The pages that a resume needs.
  Bytes demoted_bytes = 0;      ///< Host pages that were put under live blocks. Sampled when read.
  Bytes cached_host_bytes = 0;  ///< Host memory outside the page table. Sampled when read.
  Bytes inherited_bytes = 0;    ///< Held by the allocator that came before. Sampled when read.
  std::map<PoolId, ClassTally> held_by_private_pool;
  Activity activity;
  std::uint64_t ignored_driver_errors = 0;

  void reset_peaks() {
    for_each_tally([](Tally& tally) { tally.reset_peak(); });
  }
  void reset_totals() {
    for_each_tally([](Tally& tally) { tally.reset_totals(); });
  }

 private:
  void for_each_tally(void (*change)(Tally&)) {
    const auto change_all = [&](ClassTally& tally) {
      change(tally.all);
      std::ranges::for_each(tally.by_class, change);
    };
    for (ClassTally* tally :
         {&live_blocks, &live_bytes, &active_blocks, &active_bytes, &requested_bytes, &held_bytes,
          &segments, &split_blocks, &split_bytes}) {
      change_all(*tally);
    }
    for (auto& [id, tally] : held_by_private_pool) change_all(tally);
    for (Tally* tally :
         {&pending_bytes, &stranded_bytes, &host_page_bytes, &spilled_bytes, &paused_bytes}) {
      change(*tally);
    }
  }
};

}  // namespace torch_pool
