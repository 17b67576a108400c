#pragma once

#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "base/spin_lock.h"
#include "driver/stream_calls.h"
#include "heap/block.h"

namespace torch_pool {

/// A stream besides its own that uses a block. It may belong to another device.
struct Use {
  StreamCalls* driver = nullptr;
  Stream stream{};

  auto operator<=>(const Use&) const = default;
};

/// Blocks that were freed while other streams may still use them. Safe from any thread.
///
/// A block waits for an event on each such stream, recorded when it is freed. If the stream is
/// capturing then, the event is put off. So it is for an external stream, which may be gone: that
/// one gets its event during the next call that names it, or else waits for `wait_for_all`.
class PendingFrees {
 public:
  using Filter = std::function<bool(const Block&)>;

  struct Wait {
    Use use;
    std::shared_ptr<Event> event;  ///< Null while it is put off.
  };
  struct Entry {
    Block* block = nullptr;
    std::vector<Wait> waits;
    std::uint64_t age = 0;  ///< Lower is older.
  };

  /// Never fails.
  void add(Block& block, const std::vector<Use>& uses);
  /// Records the events that were put off, and finds the blocks whose events have passed.
  void poll();
  /// Records the events that were put off on a stream that the caller is using.
  void catch_up_on(const Use& use) {
    if (any_put_off_) [[unlikely]] {
      record_put_off(use);
    }
  }
  /// Waits on the host for every block. Call `poll` first.
  void wait_for_all();
  /// The same, but only if an event is put off.
  void wait_for_put_off() {
    if (any_put_off_) wait_for_all();
  }

  // These make no driver call.

  [[nodiscard]] bool empty() const;
  /// Forgets and returns the blocks that need wait no longer.
  [[nodiscard]] std::vector<Block*> take_finished();
  /// The oldest block that `filter` accepts and whose events are all recorded, or null.
  [[nodiscard]] const Block* oldest(const Filter& filter) const;
  /// Forgets that block, for a caller who will make a stream wait for its events.
  [[nodiscard]] std::optional<Entry> take_oldest(const Filter& filter);
  void put(Entry entry);
  [[nodiscard]] Bytes recount() const;

 private:
  /// One wait of one entry.
  struct Item {
    std::uint64_t age = 0;
    Wait wait;
  };
  using Queues = std::map<Use, std::deque<Item>>;

  [[nodiscard]] const Entry* find_oldest(const Filter& filter) const;
  void record_put_off(const Use& use);
  [[nodiscard]] std::vector<Use> streams_of(const Queues& queues) const;
  [[nodiscard]] std::optional<Item> first_of(const Use& use) const;
  void end_wait(const Item& item);
  void unqueue(const Wait& wait, std::uint64_t age);

  mutable SpinLock mutex_;
  std::uint64_t added_ = 0;
  std::map<std::uint64_t, Entry> entries_;
  /// A stream's events pass in order, so only the first of each queue needs a query.
  Queues queues_;
  Queues put_off_;
  std::atomic<bool> any_put_off_{false};
  std::vector<Block*> finished_;
};

}  // namespace torch_pool
