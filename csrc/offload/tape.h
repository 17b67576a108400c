#pragma once

#include <span>

#include "offload/inventory.h"

// Note [The tape]. A *value* is what one tensor holds between two writes. An *entry* says which
// operator made it, and from which values. A tensor can be *dropped* if the entries lead to it from
// tensors that are still there, which are its *sources*. Entries point only backwards, so the tape
// has no list of them, and each goes with the last value that needs it.

namespace torch_pool {

struct Value {
  Bytes size = 0;
  Tracked* tensor = nullptr;  ///< Null once it has been overwritten or freed.
  std::shared_ptr<TapeEntry> entry{};
  bool needs_gradients = false;
};

struct TapeEntry {
  struct Input {
    std::shared_ptr<Value> value;  ///< Null if the operator overwrites all of it.
    Part part;
    bool may_be_copy = false;
    bool is_written = false;
  };

  std::uint64_t serial = 0;
  std::size_t depth = 0;
  std::unique_ptr<Recipe> recipe{};
  Stream stream{};
  Workload work{};
  Bytes all_bytes = 0;
  std::vector<Input> inputs{};
  std::vector<std::weak_ptr<Value>> outputs{};
  std::vector<Tracked*> users{};  ///< The dropped tensors that it is needed for.
};

/// How to make one tensor again.
struct Chain {
  std::vector<std::shared_ptr<TapeEntry>> entries;
  std::vector<Tracked*> sources;
};

/// Notes how each large tensor was made. Not thread-safe. See Note [The tape].
class Tape {
 public:
  Tape(const Forecast& forecast, const Inventory& inventory)
      : forecast_(forecast), inventory_(inventory) {}

  /// What it holds now. Null if it can change unseen.
  [[nodiscard]] static std::shared_ptr<Value> value_of(Tracked& tensor);
  /// Its bytes are about to change, or to go.
  static void end_value(Tracked& tensor);
  /// Whether the tape says how it was made, and only autograd is likely to keep it.
  [[nodiscard]] static bool has_made(const Tracked& tensor) {
    return tensor.value && tensor.value->entry && tensor.value->needs_gradients;
  }

  /// Takes the call's recipe, if its operands all have values. Each of `results` has `tracked` set
  /// if the call has made it, or has written it in place.
  void record(Call& call, std::span<const Operand> results);

  /// Empty if the tape does not lead to it, or only from afar. With `asks_holders`, it goes past
  /// tensors that have just been freed, or whose pointers have just been taken.
  /// It prefers sources that the forecast says will stay.
  [[nodiscard]] static std::optional<Chain> chain_to(const Tracked& tensor, bool asks_holders);
  /// The same from the nearest sources, whatever the forecast says.
  [[nodiscard]] static std::optional<Chain> shortest_chain_to(const Tracked& tensor,
                                                              bool asks_holders);

  // Entries hold copies of small tensors, so a result that the program keeps must not keep them
  // all.

  /// Call as the gate goes up.
  void start() { pass_ends_ = {}; }
  void note_direction(bool is_backward);
  [[nodiscard]] bool is_backward() const { return is_backward_; }
  /// Forgets how the tensors were made that no backward pass is likely to need.
  void shorten();
  /// The same for all but the dropped ones. False if there was nothing to forget.
  bool clear();

 private:
  const Forecast& forecast_;
  const Inventory& inventory_;
  std::uint64_t serials_ = 0;
  bool is_backward_ = false;
  /// When the latest backward passes ended, the newest first. A pipeline has a few under way.
  std::array<Forecast::Tick, 4> pass_ends_{};
};

}  // namespace torch_pool
