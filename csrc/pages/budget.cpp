#include "pages/budget.h"

#include "base/process.h"

namespace torch_pool {
namespace {

constexpr Bytes kUsualHeadroom = kGiB;
constexpr Bytes kUsualHeadroomsPerDevice = 16;
constexpr Bytes kKeptForSpilling = 128 * kMiB;

/// The pool asks the device how much is free at least once for this much growth.
constexpr Bytes kMostCredit = 128 * kMiB;

}  // namespace

void Budget::apply(const Settings& settings) {
  const Bytes capacity = traits_.capacity;
  const Bytes usual = std::min(kUsualHeadroom, capacity / kUsualHeadroomsPerDevice);
  limit_ = settings.budget ? settings.budget->of(capacity) : kUnlimited;
  headroom_ = settings.headroom.value_or(Quantity{usual}).of(capacity);
  spill_limit_ = std::max(settings.spill.value_or(Quantity{}).of(capacity),
                          settings.offload.value_or(Quantity{}).of(capacity));
  owed_ = std::min(owed_, headroom_);
  credit_ = 0;
}

Bytes Budget::kept_for_spilling() const {
  return spilling_ ? std::min(headroom_, kKeptForSpilling) : 0;
}

Grant Budget::coming(Bytes size, Place place) {
  return {(place == Place::device ? device_ : host_).coming, size};
}

Grant Budget::leaving(Bytes size, Place place) {
  return {(place == Place::device ? device_ : host_).leaving, size};
}

Bytes Budget::room_under_limit() const {
  return surplus(limit(), stats_.held_bytes.all.current + device_.coming + device_.leaving);
}

Bytes Budget::room_on_host() const {
  return surplus(spill_limit_,
                 stats_.host_page_bytes.current + host_.coming + host_.leaving + kept_on_host_);
}

Bytes Budget::room_at_limit(Bytes device_free) const {
  return std::min(room_under_limit(), surplus(device_free, kept_for_spilling() + device_.coming));
}

Bytes Budget::usual_room(Bytes device_free) {
  const Bytes spare = surplus(device_free, headroom_);
  credit_ = std::min(spare, kMostCredit);
  return std::min(surplus(spare, device_.coming), room_under_limit());
}

std::optional<Bytes> Budget::room_on_credit(Bytes wanted) const {
  const Bytes credit = surplus(credit_, device_.coming);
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
  for (auto& [borrower, lent] : lent_) {
    const Bytes excess = std::min(lent, surplus(lent_in_all_, reserved_));
    lent -= excess;
    lent_in_all_ -= excess;
  }
}

void Budget::lend(const void* borrower, Bytes size) {
  size = std::min(size, floor());
  lent_[borrower] += size;
  lent_in_all_ += size;
}

Bytes Budget::lent_to(const void* borrower) const {
  const auto found = lent_.find(borrower);
  return found != lent_.end() ? found->second : 0;
}

void Budget::take_back(const void* borrower) {
  lent_in_all_ -= lent_to(borrower);
  lent_.erase(borrower);
}

Bytes Budget::addresses_left() const {
  return std::min(surplus(traits_.address_budget, addresses_),
                  traits_.has_real_addresses ? addresses_left_to_process() : kUnlimited);
}

}  // namespace torch_pool
