#pragma once

#include <utility>
#include <vector>

#include "base/hash.h"
#include "base/units.h"

namespace torch_pool {

/// Finds a record by its address in constant time: a flat table with linear probing.
template <typename Record>
class AddressTable {
 public:
  /// `address` must not be present.
  void insert(Address address, Record& record) {
    // Each collision is a branch that the processor guesses wrong, so a table that fits the caches
    // is kept sparse.
    if (++count_ * (mask_ < kSparseSlots ? 4 : 2) > mask_) [[unlikely]] {
      grow();
    }
    slots_[probe(address)] = {address, &record};
  }

  [[nodiscard]] Record* find(Address address) const { return slots_[probe(address)].record; }

  /// Removes and returns the record, or returns null.
  Record* extract(Address address) {
    std::size_t gap = probe(address);
    Record* const found = slots_[gap].record;
    if (found == nullptr) return nullptr;
    // Entries that probed past this slot move back, so that no tombstones pile up.
    for (std::size_t at = (gap + 1) & mask_; slots_[at].record != nullptr; at = (at + 1) & mask_) {
      if (((at - home(slots_[at].address)) & mask_) >= ((at - gap) & mask_)) {
        slots_[gap] = slots_[at];
        gap = at;
      }
    }
    slots_[gap] = {};
    --count_;
    return found;
  }

  /// In no particular order.
  template <typename Visit>
  void for_each(const Visit& visit) const {
    for (const Slot& slot : slots_) {
      if (slot.record != nullptr) visit(slot.address, *slot.record);
    }
  }

  [[nodiscard]] std::size_t size() const { return count_; }

 private:
  struct Slot {
    Address address{};
    Record* record = nullptr;
  };

  static constexpr unsigned kFirstBits = 12;
  static constexpr std::size_t kSparseSlots = 1U << 14U;

  [[nodiscard]] std::size_t home(Address address) const {
    return scattered(raw(address) >> 9U) >> shift_;
  }

  /// The slot that holds `address`, or the empty one where it belongs.
  [[nodiscard]] std::size_t probe(Address address) const {
    std::size_t at = home(address);
    while (slots_[at].record != nullptr && slots_[at].address != address) at = (at + 1) & mask_;
    return at;
  }

  void grow() {
    const std::vector<Slot> old = std::exchange(slots_, std::vector<Slot>(slots_.size() * 2));
    mask_ = slots_.size() - 1;
    --shift_;
    for (const Slot& slot : old) {
      if (slot.record != nullptr) slots_[probe(slot.address)] = slot;
    }
  }

  std::vector<Slot> slots_ = std::vector<Slot>(std::size_t{1} << kFirstBits);
  std::size_t mask_ = slots_.size() - 1;
  unsigned shift_ = 64 - kFirstBits;
  std::size_t count_ = 0;
};

}  // namespace torch_pool
