#include "uses/use_watch.h"

#include <algorithm>

namespace torch_pool {

void UseWatch::set_gate(std::function<void(bool)> gate) {
  const std::scoped_lock lock(mutex_);
  gate_ = std::move(gate);
  if (is_on()) gate_(true);
}

void UseWatch::set(Reason reason, bool holds) {
  if (has(reason) == holds) return;
  const std::scoped_lock lock(mutex_);
  const bool was_on = is_on();
  const auto bit = static_cast<unsigned>(reason);
  reasons_ = holds ? reasons_ | bit : reasons_ & ~bit;
  if (is_on() != was_on) gate_(!was_on);
}

void UseWatch::sort_coldest_first(std::vector<Address>& blocks) const {
  // The counter may wrap round, and uses go on meanwhile.
  const std::vector<std::uint32_t> last(last_uses_.begin(), last_uses_.end());
  const std::uint32_t now = uses_;
  std::ranges::stable_sort(blocks, std::greater{},
                           [&](Address block) { return now - last[slot_of(block)]; });
}

}  // namespace torch_pool
