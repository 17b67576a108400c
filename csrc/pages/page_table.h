#pragma once

#include <map>
#include <span>

#include "pages/page.h"

namespace torch_pool {

/// The addresses at which blocks use a page.
struct Home {
  Range range;
  Place place = Place::device;
};

/// Owns the pages that a pool holds, by their homes. It makes no driver call. Not thread-safe.
class PageTable {
 public:
  void put(Address home, std::unique_ptr<Page> page);
  /// Removes the pages whose homes start in `range`.
  [[nodiscard]] Pages take(Range range);

  [[nodiscard]] Page& page_at(Address home) const { return *homes_.at(home); }
  /// The home that contains `address`, which must be backed.
  [[nodiscard]] Home home_at(Address address) const;
  /// The homes that lie wholly in `range`, by address.
  [[nodiscard]] std::vector<Home> homes_in(Range range) const;
  /// The part of `range` that whole pages cover. All of `range` must be backed.
  [[nodiscard]] Range whole_pages_in(Range range) const;
  [[nodiscard]] Bytes bytes() const { return bytes_; }

  /// Checks the table against the ranges that the pool believes have pages.
  void check_invariants(std::span<const Range> backed, Bytes on_host) const;

 private:
  std::map<Address, std::unique_ptr<Page>> homes_;
  Bytes bytes_ = 0;
};

}  // namespace torch_pool
