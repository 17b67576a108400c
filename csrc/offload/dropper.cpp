#include "offload/dropper.h"

#include <cmath>
#include <ranges>

namespace torch_pool {
namespace {

constexpr int kNever = std::numeric_limits<int>::max();
constexpr Forecast::Tick kLastTick = std::numeric_limits<Forecast::Tick>::max();

std::atomic<Bytes> addresses_used{0};  // Of `kNowhere`, by all devices.

int grade_of_price(double price) {
  return static_cast<int>(std::floor(3 * std::log2(std::clamp(price, 1e-3, 1e3))));
}

void guard_only_if_needed(Tracked* tensor) {
  if (tensor->holder && tensor->dependents.empty() && !tensor->chain) tensor->holder->guard(false);
}

Forecast::Tick last_touched(const Tracked& tensor) { return std::max(tensor.last, tensor.remade); }

}  // namespace

void Dropper::list(Tracked& tensor) {
  if (tensor.next && tensor.next->gap < kRecompute.rest) return;
  put(resting_, {0, last_touched(tensor), tensor.serial}, tensor);
}

void Dropper::rank(Tracked& tensor) {
  rank_at(grade_of(tensor, Tape::chain_to(tensor, false)), tensor);
}

void Dropper::rank_at(int grade, Tracked& tensor) {
  if (grade < 0) last_cheap_ = forecast_.now();
  put(ranked_, {grade, tensor.next ? kLastTick - tensor.due() : tensor.last, tensor.serial},
      tensor);
}

void Dropper::put(Queue& queue, Rank rank, Tracked& tensor) {
  unlist(tensor);
  listed_[&tensor] = {&queue, queue.emplace(rank, &tensor).first};
}

void Dropper::unlist(Tracked& tensor) {
  if (const auto found = listed_.extract(&tensor)) {
    found.mapped().first->erase(found.mapped().second);
  }
}

bool Dropper::rank_rested(Forecast::Tick events) {
  const std::size_t before = resting_.size();
  while (!resting_.empty() && resting_.begin()->first.nearness + events <= forecast_.now()) {
    rank(*resting_.begin()->second);
  }
  return resting_.size() < before;
}

int Dropper::grade_of(const Tracked& tensor, const std::optional<Chain>& chain) const {
  if (!chain) return kNever;
  Seconds time{};
  for (const auto& entry : chain->entries) {
    if (entry->users.empty()) time += costs_.of(entry->work);
  }
  for (const Tracked* source : chain->sources) {
    if (source->demoted > 0) time += costs_.over_bus(source->demoted);
  }
  // If no operator will use it, something else may. Then it had better stay readable.
  const bool is_used_unseen = tensor.next && tensor.next->is_free && !tensor.wanted;
  return grade_of_price((time / costs_.over_bus(tensor.size)) + (is_used_unseen ? 1 : 0));
}

bool Dropper::is_of_use() {
  rank_rested();
  return last_cheap_ && forecast_.now() <= *last_cheap_ + (2 * forecast_.step_length());
}

Tracked* Dropper::dearest(Forecast::Tick soonest) {
  for (auto end = ranked_.end(); end != ranked_.begin();) {
    const int grade = std::prev(end)->first.grade;
    end = ranked_.lower_bound({grade, 0, 0});
    const auto foreseen = ranked_.lower_bound({grade, kLastTick / 2, 0});
    if (foreseen == ranked_.end() || foreseen->first.grade != grade) continue;
    if (foreseen->second->due() >= soonest) return foreseen->second;
  }
  return nullptr;
}

Tracked* Dropper::drop_cheapest(double highest_price, Forecast::Tick gap) {
  if (pool_.captures().any()) return nullptr;
  rank_rested();
  Tracked* const dropped = drop_ranked(highest_price, gap);
  return dropped == nullptr && rank_rested(gap) ? drop_ranked(highest_price, gap) : dropped;
}

Tracked* Dropper::drop_ranked(double highest_price, Forecast::Tick gap) {
  const int limit = grade_of_price(highest_price) + (highest_price > 1 ? 1 : 0);
  while (!ranked_.empty() && ranked_.begin()->first.grade < limit) {
    const auto [rank, tensor] = *ranked_.begin();
    std::optional<Chain> chain = Tape::chain_to(*tensor, true);
    // Its price rises when a source is freed.
    if (const int grade = grade_of(*tensor, chain); grade > rank.grade || !chain) {
      rank_at(grade, *tensor);
    } else if (joins_too_much(*tensor, *chain)) {
      rank_at(kNever, *tensor);
    } else if (tensor->distance(forecast_.now()) >= gap && drop(*tensor, *std::move(chain))) {
      return tensor;
    } else {
      put(resting_, {0, forecast_.now(), tensor->serial}, *tensor);
    }
  }
  return nullptr;
}

Tracked* Dropper::drop_from_nearest_sources(std::span<Tracked* const> tensors, bool at_any_cost) {
  if (pool_.captures().any()) return nullptr;
  for (Tracked* tensor : tensors) {
    std::optional<Chain> chain = Tape::shortest_chain_to(*tensor, true);
    if (!chain || (!at_any_cost && joins_too_much(*tensor, *chain))) continue;
    if (drop(*tensor, *std::move(chain))) return tensor;
  }
  return nullptr;
}

bool Dropper::joins_too_much(Tracked& tensor, const Chain& chain) {
  const Bytes most = pool_.room().read().usable / kRecompute.room_per_burst;
  std::vector<Tracked*> group{&tensor};
  Bytes size = 0;
  for (std::size_t next = 0; next < group.size() && size <= most; ++next) {
    const Tracked& each = *group[next];
    const Chain& own = next == 0 ? chain : *each.chain;
    size += each.size;
    for (Tracked* source : own.sources) {
      if (source->chain) add_once(group, source);
    }
    for (Tracked* dependent : each.dependents) add_once(group, dependent);
    for (const auto& entry : own.entries) {
      for (Tracked* user : entry->users) add_once(group, user);
    }
  }
  return group.size() > 1 && size > most;
}

bool Dropper::drop(Tracked& tensor, Chain chain) {
  const auto is_in_use = [](const Tracked* source) { return source->calls > 0; };
  if (std::ranges::any_of(chain.sources, is_in_use) || tensor.holder->is_reachable()) return false;
  for (const Stream stream : tensor.streams) {
    pool_.record_stream(tensor.address, pool_.driver(), stream);
  }
  // Until a holder is guarded, another thread may free its storage or take its pointer.
  const auto guard = [](Tracked* each) {
    each->holder->guard(true);
    return each->holder->is_marked();
  };
  const Address nowhere = kNowhere.start + (addresses_used.fetch_add(tensor.size) % kNowhere.size);
  if (!std::ranges::all_of(chain.sources, guard) || !guard(&tensor) ||
      !tensor.holder->move_to(nowhere)) {
    std::ranges::for_each(chain.sources, guard_only_if_needed);
    guard_only_if_needed(&tensor);
    return false;
  }
  unlist(tensor);
  inventory_.note_move(tensor, nowhere, Tracked::State::dropped);
  tensor.streams.clear();
  tensor.replayed_on.clear();
  tensor.ready.reset();
  for (const auto& entry : chain.entries) entry->users.push_back(&tensor);
  for (Tracked* source : chain.sources) source->dependents.push_back(&tensor);
  tensor.chain = std::make_shared<Chain>(std::move(chain));
  dropped_.emplace(tensor.serial, &tensor);
  meter_.step().dropped = std::max(meter_.step().dropped, inventory_.dropped_bytes());
  return true;
}

std::vector<Tracked*> Dropper::let_go(Tracked& tensor) {
  const std::shared_ptr<Chain> chain = std::exchange(tensor.chain, nullptr);
  if (!chain) return {};
  dropped_.erase(tensor.serial);
  for (const auto& entry : chain->entries) std::erase(entry->users, &tensor);
  for (Tracked* source : chain->sources) {
    std::erase(source->dependents, &tensor);
    guard_only_if_needed(source);
  }
  guard_only_if_needed(&tensor);
  return chain->sources;
}

Tracked* Dropper::last_dead(std::uint64_t& before) const {
  const std::ranges::subrange earlier(dropped_.begin(), dropped_.lower_bound(before));
  for (const auto& [serial, tensor] : earlier | std::views::reverse) {
    before = serial;
    if (tensor->dependents.empty() && !tensor->holder->has_storage()) return tensor;
  }
  return nullptr;
}

}  // namespace torch_pool
