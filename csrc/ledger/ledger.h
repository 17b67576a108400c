#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "driver/memory_calls.h"
#include "heap/heap.h"
#include "ledger/history.h"
#include "ledger/journal.h"
#include "ledger/stats.h"

namespace torch_pool {

/// The bytes in use from `low` up to, but not including, `high`.
struct Band {
  Bytes low = 0;
  Bytes high = kUnlimited;
};

/// Counts what a pool holds and hands out, and tells those who observe it. Not thread-safe.
///
/// Observers are called under the pool's lock. One that throws is only noted, so that no change is
/// left half made.
class Ledger {
 public:
  /// Hears the bytes live or pending whenever they leave the band that it last returned.
  using Watcher = std::function<Band(Bytes)>;

  [[nodiscard]] Bytes live() const { return stats_.live_bytes.all.current; }
  [[nodiscard]] Bytes held() const { return stats_.held_bytes.all.current; }
  [[nodiscard]] Bytes on_host() const { return stats_.host_page_bytes.current; }
  /// The bytes that blocks cover, whether on the device, on the host or paused.
  [[nodiscard]] Bytes backed() const { return held() + on_host() + stats_.paused_bytes.current; }
  /// Its `activity` is not filled in.
  [[nodiscard]] Stats& stats() { return stats_; }
  [[nodiscard]] const Stats& stats() const { return stats_; }
  [[nodiscard]] History& history() { return history_; }

  // The life of a block: handed out, freed by its user, and reusable once no stream needs it.

  void count_allocated(const Block& block, SizeClass kind) {
    stats_.live_blocks.add(kind, 1);
    stats_.live_bytes.add(kind, block.size);
    stats_.active_blocks.add(kind, 1);
    stats_.active_bytes.add(kind, block.size);
    stats_.requested_bytes.add(kind, block.requested);
    recent_peak_ = std::max(recent_peak_, live());
    if (stats_.active_bytes.all.current >= band_.high) [[unlikely]] {
      tell_watcher();
    }
    if (journal_) [[unlikely]] {
      journal_->allocated(block.address, block.requested, stream_of(block));
    }
  }

  void count_freed(const Block& block, SizeClass kind) {
    stats_.live_blocks.remove(kind, 1);
    stats_.live_bytes.remove(kind, block.size);
    if (journal_) [[unlikely]] {
      journal_->freed(block.address);
    }
  }

  void count_reusable(const Block& block, SizeClass kind) {
    stats_.active_blocks.remove(kind, 1);
    stats_.active_bytes.remove(kind, block.size);
    stats_.requested_bytes.remove(kind, block.requested);
    if (stats_.active_bytes.all.current < band_.low) [[unlikely]] {
      tell_watcher();
    }
  }

  void count_gained(const PoolId& pool, SizeClass kind, Bytes size, Place place);
  void count_released(const PoolId& pool, SizeClass kind, Bytes size, Place place);

  /// Held bytes that now serve the other size class.
  void count_reclassed(SizeClass from, SizeClass to, Bytes size) {
    stats_.held_bytes.of(from).remove(size);
    stats_.held_bytes.of(to).add(size);
  }

  /// Adds to the history, and tells its trackers.
  void record(Record record);

  /// Null unless a trace is being recorded.
  [[nodiscard]] Journal* journal() const { return journal_.get(); }
  std::shared_ptr<Journal> exchange_journal(std::shared_ptr<Journal> journal) {
    return std::exchange(journal_, std::move(journal));
  }
  /// Calls `watcher` at once too. An empty one stops the calls.
  void watch(Watcher watcher);

  enum class Reader : std::uint8_t { scopes, late_enable };
  /// The most bytes that were live since that reader's last call.
  [[nodiscard]] Bytes take_recent_peak(Reader reader);
  /// What the first observer that threw had to say. It is returned once.
  [[nodiscard]] std::optional<std::string> take_complaint() {
    return std::exchange(complaint_, std::nullopt);
  }

 private:
  [[gnu::noinline]] void tell_watcher();
  template <typename Call>
  void shield(const Call& call);

  Stats stats_;
  Bytes recent_peak_ = 0;
  Band band_;
  std::shared_ptr<Journal> journal_;
  History history_;
  Watcher watcher_;
  std::optional<std::string> complaint_;
  bool has_complained_ = false;
  std::array<Bytes, 2> unread_peaks_{};
};

}  // namespace torch_pool
