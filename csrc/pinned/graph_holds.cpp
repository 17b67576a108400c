#include "pinned/graph_holds.h"

#include "base/errors.h"

namespace torch_pool {
namespace {

bool is_captured(const Use& use) { return use.driver->is_capturing(use.stream); }

}  // namespace

bool GraphHolds::is_capturing() const {
  return std::ranges::any_of(captures_, [](const auto& each) { return is_captured(each.second); });
}

void GraphHolds::begin(const PoolId& id, const Use& origin) {
  // A capture that failed on this stream never ended.
  if (!is_captured(origin)) {
    std::erase_if(captures_, [&](const auto& each) { return each.second == origin; });
  }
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

bool GraphHolds::hold_if_captured(Block& block, const Use& use) {
  if (captures_.empty() || !is_captured(use)) return false;
  Holders& holders = held_[&block];
  holders.devices.insert(use.driver);
  for (const auto& [id, origin] : captures_) holders.pools.insert(id);
  return true;
}

std::vector<Block*> GraphHolds::take_released() {
  std::vector<Block*> blocks;
  std::set<Driver*> devices;
  const auto exists = [&](const PoolId& id) { return graphs_.contains(id); };
  for (const auto& [block, holders] : held_) {
    if (block->state == BlockState::live || std::ranges::any_of(holders.pools, exists)) continue;
    blocks.push_back(block);
    devices.insert(holders.devices.begin(), holders.devices.end());
  }
  for (Driver* device : devices) device->synchronize();
  for (Block* block : blocks) held_.erase(block);
  return blocks;
}

}  // namespace torch_pool
