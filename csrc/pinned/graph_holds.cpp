#include "pinned/graph_holds.h"

namespace torch_pool {

void GraphHolds::forget_captures_on(const Use& origin) {
  std::erase_if(captures_, [&](const auto& each) { return each.second == origin; });
}

void GraphHolds::begin(const PoolId& id, const Use& origin) {
  captures_.emplace_back(id, origin);
  ++graphs_[id];
}

void GraphHolds::end(const PoolId& id) {
  const auto found = std::ranges::find(captures_, id, &std::pair<PoolId, Use>::first);
  if (found != captures_.end()) captures_.erase(found);
}

void GraphHolds::release(const PoolId& id) {
  const auto found = graphs_.find(id);
  if (found == graphs_.end() || --found->second > 0) return;
  graphs_.erase(found);
  std::erase_if(captures_, [&](const auto& each) { return each.first == id; });
}

void GraphHolds::hold(Block& block, StreamCalls& device) {
  Holders& holders = held_[&block];
  holders.devices.insert(&device);
  for (const auto& [id, origin] : captures_) holders.pools.insert(id);
}

GraphHolds::Released GraphHolds::take_released() {
  Released released;
  const auto exists = [&](const PoolId& id) { return graphs_.contains(id); };
  std::erase_if(held_, [&](const auto& entry) {
    const auto& [block, holders] = entry;
    if (block->state == BlockState::live || std::ranges::any_of(holders.pools, exists))
      return false;
    released.blocks.push_back(block);
    released.devices.insert(holders.devices.begin(), holders.devices.end());
    return true;
  });
  return released;
}

}  // namespace torch_pool
