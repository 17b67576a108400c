#include "ledger/history.h"

#include <chrono>

namespace torch_pool {

std::int64_t microseconds_since_1970() {
  using namespace std::chrono;
  return duration_cast<microseconds>(system_clock::now().time_since_epoch()).count();
}

void History::configure(const HistoryOptions& options) {
  options_ = options;
  active_ = options.enabled || !trackers_.empty();
  if (!options.enabled) clear();
}

void History::attach(Tracker tracker) {
  trackers_.push_back(std::move(tracker));
  active_ = true;
}

void History::add(Record& record) {
  record.microseconds = microseconds_since_1970();
  const bool gives_back = record.action == Action::segment_free || record.action == Action::unmap;
  if (options_.stacks < (gives_back ? StackDetail::all : StackDetail::allocations)) {
    record.origin.stack.reset();
  }
  if (!options_.enabled || options_.skipped[static_cast<std::size_t>(record.action)]) return;
  records_.push_back(record);
  while (records_.size() > options_.capacity) records_.pop_front();
}

}  // namespace torch_pool
