#pragma once

#include <ATen/core/ivalue.h>
#include <c10/util/FunctionRef.h>
#include <c10/util/SmallVector.h>

#include "gate/device_gate.h"
#include "gate/recipe.h"
#include "uses/turnstile.h"

namespace torch_pool {

/// Empty unless it has memory of its own. Its `part` may be too small to be tracked.
[[nodiscard]] std::optional<Operand> operand_of(const c10::TensorImpl& tensor);

/// The dense tensors that a sparse one is made of.
[[nodiscard]] std::vector<at::Tensor> parts_of(const c10::TensorImpl& tensor);

/// Visits the storage of a tensor, of each part of a sparse one, or of each tensor of a list.
void for_each_storage(const c10::IValue& value, c10::function_ref<void(c10::StorageImpl&)> visit);

/// Whether its storage, sizes and strides say all about it.
[[nodiscard]] bool is_dense(const at::Tensor& tensor);
[[nodiscard]] bool is_large(const at::Tensor& tensor);

/// One call of an operator on its way through the gates of the devices that its tensors are on.
class Passage {
 public:
  /// `model` has the kind, name and action of the call. With `takes_copies`, the operator cares
  /// only for the bytes of what it reads.
  explicit Passage(const Call& model, bool takes_copies = false)
      : kind_(model.kind), name_(model.name), action_(model.action), takes_copies_(takes_copies) {}
  Passage(const Passage&) = delete;
  Passage& operator=(const Passage&) = delete;
  /// If the operator has thrown, it ends the calls.
  ~Passage();

  /// The argument must stay where it is until `begin` has returned.
  void add_argument(c10::IValue& argument, bool is_written);
  /// The operator puts its tensors to use on this stream, and not on the current one.
  void set_stream(c10::Stream stream) { stream_ = stream; }
  /// Whether the call should go on the tape, if it can. Ask once it has its arguments.
  [[nodiscard]] bool wants_recipe() const;
  /// It may replace some of the arguments.
  void begin();
  void add_result(const c10::IValue& result, bool is_in_list = false);
  /// Call it after `add_result`, with the arguments as they were before `begin`.
  void add_recipe(Arguments arguments, c10::ArrayRef<c10::IValue> results);
  void end();

 private:
  struct Leg {
    DeviceGate* gate;
    Call call;
    std::vector<c10::IValue*> arguments{};  ///< For each operand. Null if it cannot be replaced.
    std::vector<Operand> results{};
  };
  /// The storage that an operator was given, and the one that it stands for.
  struct Substitute {
    c10::Storage copy;
    c10::Storage original;
  };

  /// Null unless that device's gate is up.
  [[nodiscard]] Leg* leg_for(c10::Device device);
  void add_tensor(const at::Tensor& tensor, bool is_written, c10::IValue* argument);
  void substitute(c10::IValue& argument, Address start);

  Call::Kind kind_;
  std::string_view name_;
  Forecast::Key action_;
  bool takes_copies_;
  std::uint64_t first_serial_ = 0;
  std::optional<c10::Stream> stream_;
  c10::SmallVector<Leg, 1> legs_;
  std::vector<Substitute> substitutes_;
  std::optional<turnstile::Inside> inside_;
};

}  // namespace torch_pool
