#include "pages/budget.h"

#include "base/process.h"

namespace torch_pool {
namespace {

struct BudgetTuning {
  /// cuBLAS, NCCL and kernels that load late allocate past the pool. A small device spares less.
  Bytes usual_headroom = kGiB, headrooms_per_device = 16;
  /// Host pages need page tables on the device.
  Bytes kept_for_spilling = 128 * kMiB;
  /// The pool asks the device how much is free at least once for this much growth.
  Bytes most_credit = 128 * kMiB;
};
constexpr BudgetTuning kBudget;

}  // namespace

void Budget::apply(const Settings& settings) {
  const Bytes capacity = traits_.capacity;
  const Bytes usual = std::min(kBudget.usual_headroom, capacity / kBudget.headrooms_per_device);
  limit_ = settings.budget ? settings.budget->of(capacity) : kUnlimited;
  headroom_ = settings.headroom.value_or(Quantity{usual}).of(capacity);
  spill_limit_ = std::max(settings.spill.value_or(Quantity{}).of(capacity),
                          settings.offload.value_or(Quantity{}).of(capacity));
  owed_ = std::min(owed_, headroom_);
  credit_ = 0;
}

Bytes Budget::kept_for_spilling() const {
  return spilling_ ? std::min(headroom_, kBudget.kept_for_spilling) : 0;
}

Bytes Budget::room_under_limit() const {
  return surplus(limit(),
                 stats_.held_bytes.all.current + grants_.device.coming + grants_.device.leaving);
}

Bytes Budget::room_on_host() const {
  return surplus(spill_limit_, stats_.host_page_bytes.current + grants_.host.coming +
                                   grants_.host.leaving + grants_.cached_on_host);
}

Bytes Budget::room_at_limit(Bytes device_free) const {
  return std::min(room_under_limit(),
                  surplus(device_free, kept_for_spilling() + grants_.device.coming));
}

Bytes Budget::usual_room(Bytes device_free) {
  const Bytes spare = surplus(device_free, headroom_);
  credit_ = std::min(spare, kBudget.most_credit);
  return std::min(surplus(spare, grants_.device.coming), room_under_limit());
}

std::optional<Bytes> Budget::room_on_credit(Bytes wanted) const {
  const Bytes credit = surplus(credit_, grants_.device.coming);
  const Bytes under_limit = room_under_limit();
  if (std::min(wanted, under_limit) > credit) return std::nullopt;
  return std::min(credit, under_limit);
}

void Budget::note_growth(Bytes size, std::optional<Bytes> device_free) {
  credit_ = surplus(credit_, size);
  if (!device_free) return;
  owed_ = std::min(owed_ + size, surplus(headroom_, *device_free));
  if (owed_ > 0 && std::exchange(has_repaid_, false) && !keeps_headroom()) ++times_borrowed_back_;
}

void Budget::note_release(Bytes size) {
  has_repaid_ = has_repaid_ || owed_ > 0;
  owed_ = surplus(owed_, size);
}

void Budget::stop_keeping_headroom() {
  times_borrowed_back_ = 0;
  has_repaid_ = false;
}

void Budget::unreserve(Bytes size) {
  reserved_ -= size;
  for (auto& [space, paused] : paused_floors_) {
    const Bytes excess = std::min(paused, surplus(paused_floor_in_all_, reserved_));
    paused -= excess;
    paused_floor_in_all_ -= excess;
  }
}

void Budget::pause_floor(const void* space, Bytes size) {
  size = std::min(size, floor());
  paused_floors_[space] += size;
  paused_floor_in_all_ += size;
}

Bytes Budget::floor_of_paused(const void* space) const {
  const auto found = paused_floors_.find(space);
  return found != paused_floors_.end() ? found->second : 0;
}

void Budget::resume_floor(const void* space) {
  paused_floor_in_all_ -= floor_of_paused(space);
  paused_floors_.erase(space);
}

Bytes Budget::addresses_left() const {
  return std::min(surplus(traits_.address_budget, addresses_),
                  traits_.has_real_addresses ? addresses_left_to_process() : kUnlimited);
}

}  // namespace torch_pool
