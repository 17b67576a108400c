#pragma once

#include <map>
#include <ranges>
#include <vector>

#include "arena/space.h"

namespace torch_pool {

/// The spaces of one pool, by name. Not thread-safe.
///
/// A space that is made while the whole pool is paused starts out paused. None may be made while
/// the main space is changing.
class Spaces {
 public:
  Spaces();

  [[nodiscard]] Space& main() const { return *main_; }
  /// Spilled blocks live apart, where no hit looks.
  [[nodiscard]] Space& spill() const { return *spill_; }
  [[nodiscard]] auto all() const {
    return spaces_ | std::views::transform([](auto& entry) -> Space& { return *entry.second; });
  }
  [[nodiscard]] std::size_t size() const { return spaces_.size(); }

  /// These return null for one that does not exist.
  [[nodiscard]] Space* find(const PoolId& id) const;
  [[nodiscard, gnu::noinline]] Space* find_region(Tag tag) const;

  /// These make it if need be.
  Space& region(Tag tag);
  Space& private_pool(const PoolId& id);
  /// For what PyTorch keeps for the whole process, but asks for inside a region's private pool. A
  /// graph may use that memory even after it is freed, so this space never gives any up.
  Space& process_pool();

  /// The areas whose idle memory may move or be released: of every such space, or of `only`.
  [[nodiscard]] std::vector<Area*> giving_areas(std::optional<Backing> backing,
                                                const PoolId& only = kMainPool) const;
  /// Removes the private pools that are released and have no addresses left.
  [[nodiscard]] std::vector<std::shared_ptr<Space>> take_empty_pools();

 private:
  Space& add(const PoolId& key, const PoolId& id, Role role);

  Space* main_ = nullptr;
  Space* spill_ = nullptr;
  std::map<PoolId, std::shared_ptr<Space>> spaces_;
  std::map<Tag, Space*> regions_;
};

}  // namespace torch_pool
