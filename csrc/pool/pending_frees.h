#pragma once

#include <functional>
#include <list>
#include <memory>
#include <vector>

#include "pool/block_notes.h"

namespace torch_pool {

/// Blocks that were freed while other streams may still use them, oldest first. Not thread-safe.
class PendingFrees {
 public:
  using Filter = std::function<bool(const Block&)>;

  /// Whether events may be recorded now, or must be put off until a capture is over.
  enum class Events : std::uint8_t { record, put_off };

  [[nodiscard]] bool empty() const { return entries_.empty(); }

  /// Never fails: an event that cannot be recorded now is recorded by a later call.
  void add(Block& block, const std::vector<Use>& uses, Events events);

  /// Records the events that were put off, and hands over each block whose events have passed.
  void collect(const std::function<void(Block&)>& finish);

  /// The oldest block that `filter` accepts and whose events are all recorded, or null.
  [[nodiscard]] Block* oldest(const Filter& filter) const;

  /// Makes `stream` wait on the device for the block's events, and forgets the block.
  void order_after(Block& block, Driver& driver, Stream stream);

  /// They stay valid without the pool's lock, so the host can wait for them.
  [[nodiscard]] std::vector<std::shared_ptr<Event>> events() const;

  [[nodiscard]] Bytes recount() const;

 private:
  struct Wait {
    Use use;
    std::shared_ptr<Event> event;  ///< Null until it is recorded.
  };
  struct Entry {
    Block* block = nullptr;
    std::vector<Wait> waits;
  };

  static void record_events(Entry& entry);

  std::list<Entry> entries_;
};

}  // namespace torch_pool
