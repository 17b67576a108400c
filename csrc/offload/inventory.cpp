#include "offload/inventory.h"

#include <numeric>

namespace torch_pool {

Tracked* Inventory::add(Address block) {
  if (by_address_.contains(block)) return nullptr;
  const std::optional<FollowedBlocks::Facts> facts =
      pool_.followed_blocks().follow(block, ++tickets_);
  if (!facts) return nullptr;
  const auto tensor = std::make_shared<Tracked>();
  tensor->address = block;
  tensor->size = facts->range.size;
  tensor->owner = facts->stream;
  tensor->is_ordinary = facts->is_ordinary;
  tensor->serial = next_serial_++;
  tensor->ticket = tickets_;
  tensor->demoted = pool_.demotion().on_host(block);
  tensor->born = tensor->last = forecast_.now();
  by_ticket_.emplace(tickets_, tensor);
  return by_address_.emplace(block, tensor).first->second.get();
}

void Inventory::remove(Tracked& tensor) {
  set_movable(tensor, false);
  set_state(tensor, Tracked::State::in_block);
  tensor.is_gone = true;
  by_ticket_.erase(tensor.ticket);
  // Another tensor may have moved into its block before the free was noticed.
  const auto found = by_address_.find(tensor.address);
  if (found != by_address_.end() && found->second.get() == &tensor) by_address_.erase(found);
}

void Inventory::note_move(Tracked& tensor, Address address, Tracked::State state) {
  const Entry entry = by_address_.extract(tensor.address).mapped();
  by_address_[address] = entry;
  by_ticket_.erase(std::exchange(tensor.ticket, 0));
  tensor.address = address;
  tensor.has_moved = true;
  tensor.demoted = 0;
  set_state(tensor, state);
  if (state != Tracked::State::in_block) return;
  tensor.ticket = ++tickets_;
  by_ticket_.emplace(tensor.ticket, entry);
  pool_.followed_blocks().follow(address, tensor.ticket);
  tensor.demoted = pool_.demotion().on_host(address);
}

void Inventory::set_state(Tracked& tensor, Tracked::State state) {
  const Tracked::State before = std::exchange(tensor.state, state);
  if (before == state) return;
  if (before == Tracked::State::away) away_ -= tensor.size;
  if (before == Tracked::State::dropped) dropped_ -= tensor.size;
  if (state == Tracked::State::away) away_ += tensor.size;
  if (state == Tracked::State::dropped) dropped_ += tensor.size;
  pool_.followed_blocks().set_away_bytes(away_ + dropped_);
}

Inventory::Entry Inventory::around(Address address) const {
  const auto above = by_address_.upper_bound(address);
  if (above == by_address_.begin()) return nullptr;
  const Entry& tensor = std::prev(above)->second;
  return address < tensor->address + tensor->size ? tensor : nullptr;
}

std::vector<Inventory::Entry> Inventory::take_freed() {
  std::vector<Entry> freed;
  for (const std::uint64_t ticket : pool_.followed_blocks().take_freed()) {
    if (const auto found = by_ticket_.find(ticket); found != by_ticket_.end()) {
      freed.push_back(found->second);
    }
  }
  return freed;
}

void Inventory::set_movable(Tracked& tensor, bool is_movable) {
  if (std::exchange(tensor.is_movable, is_movable) == is_movable) return;
  movable_ = is_movable ? movable_ + tensor.size : movable_ - tensor.size;
  forget_needed(tensor);
}

void Inventory::note_needed(Tracked& tensor) {
  if (!tensor.is_movable) return;
  forget_needed(tensor);
  tensor.needed = forecast_.now();
  recent_.at(tensor.needed % recent_.size()) += tensor.size;
}

void Inventory::forget_needed(Tracked& tensor) {
  const Forecast::Tick needed = std::exchange(tensor.needed, 0);
  if (needed != 0 && needed + recent_.size() > forecast_.now()) {
    recent_.at(needed % recent_.size()) -= tensor.size;
  }
}

Bytes Inventory::idle_movable_bytes() const {
  return movable_ - std::reduce(recent_.begin(), recent_.end());
}

}  // namespace torch_pool
