#pragma once

#include <map>
#include <vector>

#include "arena/space.h"

namespace torch_pool {

/// The host pages that were put under live blocks. It makes no driver call.
///
/// Note [Demoted pages]. A new tensor must not land on a host page. So whatever is free in one is
/// withdrawn from its heap, until the page is promoted or has no live block left.
class DemotedPages {
 public:
  struct Entry {
    Area* area = nullptr;
    Range home;
    std::vector<Block*> unused{};  ///< Withdrawn.
    Bytes unused_bytes = 0;
  };

  [[nodiscard]] Bytes bytes() const { return bytes_; }
  [[nodiscard]] Bytes unused_bytes() const { return unused_bytes_; }

  /// `near` is a block of the same range, from which those in the page are quickly found.
  void add(Range home, Block& near);
  /// Call when a block that was in a demoted page has become part of the free block `block`.
  void withdraw_from(Block& block);
  /// Forgets the pages in `range`, which has device pages again. Returns their bytes.
  Bytes restore(Range range);
  /// Forgets the pages that have been idle since the fence `passed`, and leaves holes there.
  [[nodiscard]] std::vector<Entry> take_idle(Epoch passed);
  [[nodiscard]] bool has_idle() const;
  [[nodiscard]] bool has_any_in(const Space& space) const;

 private:
  void withdraw(Entry& entry, Block& block);

  std::map<Address, Entry> entries_;
  Bytes bytes_ = 0;
  Bytes unused_bytes_ = 0;
};

}  // namespace torch_pool
