#pragma once

#include <array>
#include <atomic>
#include <functional>
#include <mutex>
#include <vector>

#include "base/hash.h"
#include "base/units.h"

namespace torch_pool {

/// Hears from the gate which blocks of one device are used, for as long as somebody has a reason to
/// know. Unlike the offloader it keeps no record of a tensor. Safe from any thread.
class UseWatch {
 public:
  enum class Reason : std::uint8_t {
    neighbours = 1,  ///< They want the job's live memory, or have it.
    paused = 2,      ///< Some tensors have no memory behind them.
    swap = 4,        ///< Operators have to stop at the turnstile.
  };

  /// `gate` hears when the watch begins and ends. Without one, no use is heard of.
  void set_gate(std::function<void(bool)> gate);
  void set(Reason reason, bool holds);
  [[nodiscard]] bool is_on() const { return reasons_.load(std::memory_order_relaxed) != 0; }
  [[nodiscard]] bool has(Reason reason) const {
    return (reasons_ & static_cast<unsigned>(reason)) != 0;
  }

  /// `block` is null for a use that names none, such as the replay of a graph.
  void note(Address block) {
    last_uses_.at(slot_of(block)).store(++uses_, std::memory_order_relaxed);
  }
  [[nodiscard]] std::uint32_t uses() const { return uses_; }
  /// Those that were never seen keep their order, at the front.
  void sort_coldest_first(std::vector<Address>& blocks) const;

 private:
  /// Blocks that meet in a slot seem as warm as the warmest of them, which costs only speed.
  static constexpr unsigned kSlotBits = 14;
  static std::size_t slot_of(Address block) { return scattered(raw(block)) >> (64 - kSlotBits); }

  std::mutex mutex_;  ///< For `gate_`, and for changing the reasons.
  std::function<void(bool)> gate_ = [](bool /*is_on*/) {};
  std::atomic<unsigned> reasons_{0};
  std::atomic<std::uint32_t> uses_{0};
  std::array<std::atomic<std::uint32_t>, 1U << kSlotBits> last_uses_{};
};

}  // namespace torch_pool
