#pragma once

#include <deque>
#include <vector>

namespace torch_pool {

/// Records with stable addresses that are recycled, so that a steady state never calls `malloc`.
template <typename Record>
class Slab {
 public:
  /// The record holds whatever its last user left in it.
  [[nodiscard]] Record& take() {
    if (spare_.empty()) [[unlikely]] {
      // Room for every record to come back, so that `give_back` cannot fail.
      if (spare_.capacity() <= records_.size()) spare_.reserve(2 * (records_.size() + 1));
      return records_.emplace_back();
    }
    Record* record = spare_.back();
    spare_.pop_back();
    return *record;
  }

  void give_back(Record& record) { spare_.push_back(&record); }

  [[nodiscard]] std::size_t in_use() const { return records_.size() - spare_.size(); }

 private:
  std::deque<Record> records_;
  std::vector<Record*> spare_;
};

}  // namespace torch_pool
