#pragma once

#include <atomic>
#include <map>
#include <optional>
#include <utility>

#include "base/settings.h"
#include "driver/memory_calls.h"
#include "ledger/stats.h"

namespace torch_pool {

/// Bytes that count against the limits while they are on their way into the pool or out of it.
/// They stop counting when it is destroyed, which needs no lock.
class Grant {
 public:
  Grant() = default;
  Grant(std::atomic<Bytes>& total, Bytes size) : total_(&total), size_(size) { total += size; }
  Grant(Grant&& other) noexcept
      : total_(std::exchange(other.total_, nullptr)), size_(other.size_) {}
  Grant& operator=(Grant&& other) noexcept {
    std::swap(total_, other.total_);
    std::swap(size_, other.size_);
    return *this;
  }
  ~Grant() {
    if (total_ != nullptr) *total_ -= size_;
  }

 private:
  std::atomic<Bytes>* total_ = nullptr;
  Bytes size_ = 0;
};

/// The totals of a pool's grants, by the place of their memory. Safe from any thread.
class Grants {
 public:
  /// For memory that is being created.
  [[nodiscard]] Grant coming(Bytes size, Place place = Place::device) {
    return {of(place).coming, size};
  }
  /// For memory that the pool no longer counts as held, and has yet to give back.
  [[nodiscard]] Grant leaving(Bytes size, Place place = Place::device) {
    return {of(place).leaving, size};
  }

  struct Sums {
    std::atomic<Bytes> coming{0};
    std::atomic<Bytes> leaving{0};
  };
  Sums device;
  Sums host;
  std::atomic<Bytes> cached_on_host{0};  ///< Outside the page table, and under the spill limit.

 private:
  [[nodiscard]] Sums& of(Place place) { return place == Place::device ? device : host; }
};

/// The arithmetic of the budget, reservations, headroom and the spill limit. It makes no driver
/// call: `device_free` is what the caller has heard from the device. Not thread-safe.
class Budget {
 public:
  /// `stats` says what the pool holds.
  Budget(const DeviceTraits& traits, const Stats& stats, const Grants& grants)
      : traits_(traits), stats_(stats), grants_(grants) {}

  void apply(const Settings& settings);
  [[nodiscard]] Bytes total() const { return limit_; }
  /// What the pool may hold: the budget, less what is inherited.
  [[nodiscard]] Bytes limit() const {
    return limit_ == kUnlimited ? limit_ : surplus(limit_, inherited_);
  }
  /// What the allocator that came before the pool still holds.
  [[nodiscard]] Bytes inherited() const { return inherited_; }
  void set_inherited(Bytes size) { inherited_ = size; }
  [[nodiscard]] Bytes headroom() const { return headroom_; }
  [[nodiscard]] Bytes spill_limit() const { return spill_limit_; }
  /// While requests can spill, a little of the device stays free for the host pages' page tables.
  void set_spilling(bool spilling) { spilling_ = spilling; }
  [[nodiscard]] Bytes kept_for_spilling() const;

  // The bytes that may be created.

  [[nodiscard]] Bytes room_under_limit() const;
  [[nodiscard]] Bytes room_on_host() const;
  /// With the headroom.
  [[nodiscard]] Bytes room_at_limit(Bytes device_free) const;
  /// Without the headroom. It also renews the credit.
  [[nodiscard]] Bytes usual_room(Bytes device_free);
  /// The same without asking the device, or nothing if the credit does not cover `wanted`.
  [[nodiscard]] std::optional<Bytes> room_on_credit(Bytes wanted) const;

  /// The headroom that tensors have borrowed.
  [[nodiscard]] Bytes owed() const { return owed_; }
  /// `device_free` is given for growth that may have reached into the headroom.
  void note_growth(Bytes size, std::optional<Bytes> device_free);
  void note_release(Bytes size);
  /// Whether the job has borrowed the headroom back so often that it had better keep it.
  [[nodiscard]] bool keeps_headroom() const { return times_borrowed_back_ >= 2; }
  void stop_keeping_headroom();

  // Reservations are a floor on the bytes held. A paused space takes its part of the floor along.

  [[nodiscard]] Bytes reserved() const { return reserved_; }
  [[nodiscard]] Bytes floor() const { return reserved_ - paused_floor_in_all_; }
  void reserve(Bytes size) { reserved_ += size; }
  void unreserve(Bytes size);
  /// Lowers the floor by up to `size`, until `resume_floor` names the same space.
  void pause_floor(const void* space, Bytes size);
  [[nodiscard]] Bytes floor_of_paused(const void* space) const;
  void resume_floor(const void* space);

  [[nodiscard]] Bytes addresses() const { return addresses_; }
  [[nodiscard]] Bytes addresses_left() const;
  void add_addresses(Bytes size) { addresses_ += size; }
  void remove_addresses(Bytes size) { addresses_ -= size; }

 private:
  const DeviceTraits traits_;
  const Stats& stats_;
  const Grants& grants_;
  Bytes owed_ = 0;
  int times_borrowed_back_ = 0;
  bool has_repaid_ = false;
  Bytes limit_ = kUnlimited;
  Bytes inherited_ = 0;
  Bytes headroom_ = 0;
  Bytes spill_limit_ = 0;
  bool spilling_ = false;
  Bytes credit_ = 0;  ///< May be created without asking the device how much is free.
  Bytes reserved_ = 0;
  Bytes paused_floor_in_all_ = 0;
  std::map<const void*, Bytes> paused_floors_;
  Bytes addresses_ = 0;
};

}  // namespace torch_pool
