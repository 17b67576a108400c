#pragma once

#include <algorithm>
#include <array>
#include <optional>

#include "base/errors.h"
#include "base/units.h"

namespace torch_pool {

/// Where a device's memory is at one moment.
struct Account {
  int device = 0;
  Bytes capacity = 0;
  Bytes device_free = 0;
  Bytes budget = kUnlimited;
  Bytes inherited = 0;       ///< Held by the allocator that came before the pool.
  Bytes limit = kUnlimited;  ///< What that leaves of the budget.
  Bytes reserved = 0;
  Bytes headroom = 0;
  Bytes held = 0;
  Bytes live = 0;
  Bytes pending = 0;
  Bytes private_free = 0;  ///< Free, but kept for graphs and other private pools.
  Bytes on_host = 0;       ///< Pages that spilled.
  Bytes paused = 0;        ///< Pages that a resume needs.

  /// The bytes that blocks cover, on the device or not.
  [[nodiscard]] Bytes backed() const { return held + on_host + paused; }
  [[nodiscard]] Bytes used() const { return live + pending; }
  /// The most that the pool could hold on an empty device.
  [[nodiscard]] Bytes most() const { return std::min(budget, capacity); }
  /// The most that tensors could use as things stand.
  [[nodiscard]] Bytes within_reach() const {
    return surplus(std::min(limit, held + device_free) + on_host + paused, private_free);
  }
};

enum class Purpose : std::uint8_t { allocate, reserve, resume };

/// Whether host memory could have served a request.
struct Spilling {
  bool suits_request = false;  ///< Whatever the setting.
  Bytes limit = 0;             ///< Zero unless the request was allowed to spill.
};

/// Another job of this user that holds memory on the device.
struct Neighbour {
  enum class Answer : std::uint8_t {
    gave_all,            ///< It was asked.
    silent,              ///< It was asked, but is stopped.
    too_little,          ///< It was not asked, because that would not have helped.
    does_not_cooperate,  ///< It was not asked.
    cooperation_is_off,  ///< It was not asked, because this job does not cooperate.
  };

  std::uint64_t process = 0;
  std::string command;
  Bytes held = 0;
  Bytes reserved = 0;
  Answer answer = Answer::gave_all;
};

/// A request that could not be met.
struct Shortage : Account {
  Bytes requested = 0;
  Purpose purpose = Purpose::allocate;
  bool lacks_addresses = false;
  bool capturing = false;

  // Only in the error itself.
  Spilling spilling{};
  bool has_waited = false;
  Bytes idle = 0;
  Bytes idle_in_smallest_pages = 0;  ///< What would be idle if no page were larger than it must be.
  std::optional<Bytes> in_process{};
  std::array<Bytes, 3> largest{};
  std::vector<Neighbour> neighbours{};  ///< The largest first.

  /// Whether the budget, and not the device, is what ran out first.
  [[nodiscard]] bool is_over_budget() const {
    return limit != kUnlimited && (limit <= held + device_free || wanted() > limit);
  }
  [[nodiscard]] bool could_ever_fit() const { return wanted() <= most(); }

 private:
  [[nodiscard]] Bytes wanted() const {
    return purpose == Purpose::reserve ? reserved + requested : requested;
  }
};

/// Its message opens with PyTorch's own words, which accelerate and Lightning match.
class OutOfMemory : public Error {
 public:
  explicit OutOfMemory(const Shortage& shortage);

  [[nodiscard]] const Shortage& shortage() const { return shortage_; }

 private:
  Shortage shortage_;
};

}  // namespace torch_pool
