#include "arena/spaces.h"

namespace torch_pool {

Spaces::Spaces() {
  main_ = &add(kMainPool, kMainPool, Role::main);
  spill_ = &add(kSpillPool, kMainPool, Role::spill);
}

Space& Spaces::add(const PoolId& key, const PoolId& id, Role role) {
  Space& space = *(spaces_[key] = std::make_shared<Space>(id, role));
  if (main_ != nullptr) space.presence = main_->presence;
  TP_CHECK(space.presence != Presence::changing, "a space was made during a pause or resume");
  return space;
}

Space* Spaces::find(const PoolId& id) const {
  const auto found = spaces_.find(id);
  return found != spaces_.end() ? found->second.get() : nullptr;
}

Space* Spaces::find_region(Tag tag) const {
  const auto found = regions_.find(tag);
  return found != regions_.end() ? found->second : nullptr;
}

Space& Spaces::region(Tag tag) {
  if (Space* known = find_region(tag)) return *known;
  const PoolId id{kOwnPools, regions_.size() + 1};
  Space& space = add(id, id, Role::region);
  space.tag = tag;
  return *(regions_[tag] = &space);
}

Space& Spaces::private_pool(const PoolId& id) {
  Space* known = find(id);
  return known != nullptr ? *known : add(id, id, Role::private_pool);
}

Space& Spaces::process_pool() {
  Space& space = private_pool(kProcessPool);
  space.references = 1;
  return space;
}

std::vector<Area*> Spaces::giving_areas(std::optional<Backing> backing, const PoolId& only) const {
  std::vector<Area*> found;
  for (const auto& [id, space] : spaces_) {
    if (space->is_retained() || (only != kMainPool && only != id)) continue;
    for (Area* area : space->areas(backing)) {
      if (!area->is_absent()) found.push_back(area);
    }
  }
  return found;
}

std::vector<std::shared_ptr<Space>> Spaces::take_empty_pools() {
  std::vector<std::shared_ptr<Space>> taken;
  std::erase_if(spaces_, [&](const auto& entry) {
    const std::shared_ptr<Space>& space = entry.second;
    // A route, or a thread that is calling the driver, may still refer to the space.
    if (space->is_eager() || !space->can_give() || space.use_count() > 1) return false;
    if (!std::ranges::all_of(space->areas(), [](Area* area) { return area->ranges().empty(); })) {
      return false;
    }
    taken.push_back(space);
    return true;
  });
  return taken;
}

}  // namespace torch_pool
