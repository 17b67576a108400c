#pragma once

#include <bitset>
#include <deque>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "ledger/stats.h"

namespace torch_pool {

/// Where a call came from. The pool keeps these without looking inside.
struct Origin {
  std::shared_ptr<void> stack;
  std::string compile_context;
  std::string metadata;
};

enum class Action : std::uint8_t {
  allocate,
  free_requested,
  free_completed,
  segment_allocate,
  segment_free,
  map,
  unmap,
  snapshot,
  out_of_memory,  ///< Its range starts at the number of bytes that the device had free.
  annotate,
};
inline constexpr std::size_t kActionCount = static_cast<std::size_t>(Action::annotate) + 1;

struct Record {
  Action action = Action::allocate;
  Range range;
  Stream stream{};
  PoolId pool;
  Origin origin{};
  std::int64_t microseconds = 0;  ///< Since 1970.
};

std::int64_t microseconds_since_1970();

/// Which records carry the stack of their call.
enum class StackDetail : std::uint8_t { none, allocations, all };

struct HistoryOptions {
  bool enabled = false;
  std::size_t capacity = 1;
  StackDetail stacks = StackDetail::none;
  std::bitset<kActionCount> skipped{};
};

/// The latest actions of a pool, and those who want to hear of each. Not thread-safe.
class History {
 public:
  /// Runs under the pool's lock, as PyTorch's trackers expect to.
  using Tracker = std::function<void(const Record&)>;

  /// Whether anyone would keep or hear of a record.
  [[nodiscard]] bool is_active() const { return active_; }

  /// Turning the history off clears it.
  void configure(const HistoryOptions& options);
  void clear() { records_.clear(); }
  void attach(Tracker tracker);

  /// Stamps `record` with the time, drops a stack that is not wanted, and keeps a copy.
  void add(Record& record);
  [[nodiscard]] const std::vector<Tracker>& trackers() const { return trackers_; }
  [[nodiscard]] std::vector<Record> records() const { return {records_.begin(), records_.end()}; }

 private:
  bool active_ = false;
  HistoryOptions options_;
  std::deque<Record> records_;
  std::vector<Tracker> trackers_;
};

}  // namespace torch_pool
