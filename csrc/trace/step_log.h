#pragma once

#include <cstdint>
#include <limits>
#include <optional>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "base/units.h"

namespace torch_pool {

/// What was live at each moment of a piece of a program, and which call made it. Not thread-safe.
///
/// Moment zero is the start, and each allocation or free is one more.
class StepLog {
 public:
  static constexpr std::size_t kNever = std::numeric_limits<std::size_t>::max();

  /// A call of an operator that allocated, or a stretch of code between two operators that did.
  struct Call {
    std::string name{};
    std::string node{};  ///< Of autograd. Empty outside a backward pass.
    /// Autograd's serial number: that of `node`, or else that of the next node to be made.
    std::int64_t sequence = 0;
    std::size_t site = 0;  ///< The caller's own number for the place in the program.
    bool needs_gradients = false;
  };

  struct Allocation {
    Bytes size = 0;
    std::size_t call = kNever;  ///< `kNever` if it was live at the start.
    std::size_t born = 0;
    std::size_t freed = kNever;
    std::vector<std::int64_t> shape{};
    std::string dtype{};
    std::string maker{};  ///< The innermost operator that filled it.
  };

  explicit StepLog(Bytes live) : live_{live}, peak_(live) {}

  [[nodiscard]] std::size_t add_call(Call call);
  [[nodiscard]] Call& call(std::size_t number) { return calls_.at(number); }
  /// For a block that was live at the start.
  void add_earlier(Address address, Bytes size);
  /// Whether such a block is still at `address`.
  [[nodiscard]] bool is_earlier(Address address) const;

  // `total` is what the allocator says is live now, if it knows. That covers blocks that the log
  // was not told of.

  void allocate(Address address, Bytes size, std::size_t call, std::optional<Bytes> total);
  void free(Address address, bool in_backward, std::optional<Bytes> total);
  void fail(Bytes size, std::size_t call);
  /// Makes the last failed request a block, unless the program has allocated since.
  void end_in_failure();

  /// An operator inside `call` has returned a tensor that covers the block at `address`. Outer
  /// operators return later, so the shape that stays is the one that the program sees.
  void describe(Address address, std::size_t call, std::span<const std::int64_t> shape,
                std::string_view dtype, std::string_view maker);

  [[nodiscard]] const std::vector<Call>& calls() const { return calls_; }
  [[nodiscard]] const std::vector<Allocation>& allocations() const { return allocations_; }
  /// These two have an entry for each moment.
  [[nodiscard]] const std::vector<Bytes>& live() const { return live_; }
  [[nodiscard]] const std::vector<bool>& in_backward() const { return in_backward_; }
  [[nodiscard]] Bytes peak() const { return peak_; }
  /// Whether the last of the allocations is a request that failed.
  [[nodiscard]] bool has_failed() const { return has_failed_; }

 private:
  /// Returns its size, or zero if no block is known at `address`.
  Bytes close(Address address);
  void add_moment(Bytes live, bool in_backward);

  std::vector<Call> calls_;
  std::vector<Allocation> allocations_;
  std::unordered_map<Address, std::size_t> open_;
  std::vector<Bytes> live_;
  std::vector<bool> in_backward_{false};
  Bytes peak_;
  std::optional<Allocation> failure_;
  bool has_failed_ = false;
};

}  // namespace torch_pool
