#pragma once

#include <functional>
#include <memory>
#include <span>
#include <string_view>

#include "driver/stream_calls.h"
#include "uses/forecast.h"

namespace torch_pool {

/// The one object through which a program reaches a block: in PyTorch, a storage.
///
/// Note [Marks]. A holder can carry a *mark*, which comes off when anyone takes a pointer that
/// allows writing. Offloading takes it off itself for the time of each operator. So while the mark
/// is on, nothing but those operators has written to the block, or has kept its address.
///
/// The mark of a *guarded* holder does more. The offloader hears before it comes off, and the
/// memory stays even if the storage is freed or resized.
class Holder {
 public:
  virtual ~Holder() = default;
  [[nodiscard]] virtual bool is(const void* storage) const = 0;
  [[nodiscard]] virtual bool is_marked() = 0;
  virtual void mark() = 0;
  virtual void unmark() = 0;
  /// Frees its memory, and takes over that at `address`. False, with no change, unless it is
  /// marked.
  [[nodiscard]] virtual bool move_to(Address address) = 0;

  virtual void guard(bool is_guarded) = 0;
  [[nodiscard]] virtual bool has_storage() const = 0;
  /// An operator has taken or returned this view of the storage.
  virtual void note_view(void* view) = 0;
  /// Whether the program has any of those, or views that no operator has shown.
  [[nodiscard]] virtual bool is_reachable() = 0;
};

using OwnedBlock = std::unique_ptr<void, std::function<void(void*)>>;

/// Runs one call of an operator again, on the same stream, and gets the same bits. It has its own
/// copies of the call's small tensors.
class Recipe {
 public:
  virtual ~Recipe() = default;
  /// Whether the old bytes of the operand that it writes make no difference.
  [[nodiscard]] virtual bool overwrites_all() const = 0;
  /// Takes the start of each operand's storage, or zero for one that it overwrites. Returns the
  /// block of each large result, or null for one that is not new.
  [[nodiscard]] virtual std::vector<OwnedBlock> run(std::span<const Address> operands) const = 0;
};

/// What the time of an operator or a copy depends on.
struct Workload {
  Forecast::Key kind = 0;
  Bytes size = 0;
};

/// What offloading needs from the framework. All of it runs under the offloader's lock.
class Gate {
 public:
  virtual ~Gate() = default;
  /// From now on, the offloader hears of every operator.
  virtual void raise() = 0;
  virtual void lower() = 0;
  /// A holder with its mark on, or null if the storage cannot have one.
  [[nodiscard]] virtual std::unique_ptr<Holder> hold(void* storage) = 0;
  /// Whether the program may have taken a pointer to this block while the gate was down.
  [[nodiscard]] virtual bool may_know(const void* storage, Address block) = 0;
  /// Blocks that libraries use all the time, though no operator names them.
  [[nodiscard]] virtual std::vector<Address> workspaces() = 0;
};

struct Tracked;
struct DeviceCopy;
struct Value;

/// A large tensor that an operator takes or returns.
struct Operand {
  void* storage = nullptr;
  Address start{};  ///< Of its storage.
  Part part{};      ///< What it covers of that.
  bool is_written = false;
  bool is_in_list = false;
  bool may_be_copy = true;  ///< Unless it is written, a copy at another address will do.
  bool is_trained = false;
  void* view = nullptr;  ///< Valid until the operator runs. For a result, until the call ends.

  // The offloader fills in the rest.
  /// Unless it is zero, the operator should be given a storage that starts here instead.
  Address substitute{};
  std::shared_ptr<Tracked> tracked{};
  std::shared_ptr<DeviceCopy> copy{};
  std::shared_ptr<Value> value{};  ///< As the operator finds it.
  bool is_in_place = false;        ///< The operator has the storage itself, with its mark off.
};

/// One call of an operator, as far as it concerns one device.
struct Call {
  enum class Kind : std::uint8_t {
    /// It queues kernels on the current stream, and keeps no pointer.
    computes,
    /// It calls other operators, each of which is reported too.
    delegates,
    /// It may keep pointers, or use any stream.
    unknown,
  };

  Kind kind = Kind::computes;
  std::string_view name{};  ///< It must stay valid for good.
  Forecast::Key action = 0;
  Stream stream{};
  std::vector<Operand> operands{};
  Forecast::Key anchor = 0;        ///< The name of a small tensor of it that outlasts the steps.
  Bytes all_bytes = 0;             ///< Of its tensors on the device, small and large.
  bool reads_device = false;       ///< One of those is only read.
  bool has_indices = false;        ///< It may read only what they pick.
  std::uint64_t first_serial = 0;  ///< `Inventory::next_serial` when it began.
  bool is_backward = false;
  bool needs_gradients = false;
  std::unique_ptr<Recipe> recipe{};  ///< Given with its end, if it can run again.

  // The offloader's own.
  Bytes host_bytes = 0;
  Workload work{};
  std::unique_ptr<Event> began{};
};

}  // namespace torch_pool
