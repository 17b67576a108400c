#pragma once

#include <map>
#include <optional>
#include <set>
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
  /// A moment in the life of the table.
  enum class Stamp : std::uint64_t {};

  void put(Address home, std::unique_ptr<Page> page);
  /// Removes the pages whose homes start in `range`.
  [[nodiscard]] Pages take(Range range);
  /// Gives a new home here to a page of `source`, which may be this table. It allocates nothing.
  void move_in(PageTable& source, Address from, Address to);

  [[nodiscard]] Page& page_at(Address home) const { return *homes_.at(home).page; }
  /// The home that contains `address`, which must be backed.
  [[nodiscard]] Home home_at(Address address) const;
  /// The homes that lie wholly in `range`, by address.
  [[nodiscard]] std::vector<Home> homes_in(Range range) const;
  /// The part of `range` that whole pages cover. All of `range` must be backed.
  [[nodiscard]] Range whole_pages_in(Range range) const;
  /// The highest home in `range` whose page is no larger than `largest`.
  [[nodiscard]] std::optional<Home> last_home_in(Range range, Bytes largest) const;
  [[nodiscard]] Bytes device_bytes() const { return bytes_; }
  [[nodiscard]] std::size_t count() const { return homes_.size(); }

  [[nodiscard]] Stamp now() const { return Stamp{changes_}; }
  /// Whether the pages that filled `range` at that moment still do.
  [[nodiscard]] bool is_unchanged_since(Stamp stamp, Range range) const;

  /// Checks the table against the ranges that the pool believes have pages.
  void check_invariants(std::span<const Range> backed, Bytes on_host) const;

 private:
  struct Entry {
    std::unique_ptr<Page> page;
    Stamp since{};
  };

  std::map<Address, Entry> homes_;
  std::set<std::pair<Bytes, Address>> by_size_;
  std::uint64_t changes_ = 0;
  Bytes bytes_ = 0;
};

}  // namespace torch_pool
