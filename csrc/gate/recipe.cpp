#include "gate/recipe.h"

#include <ATen/ops/empty.h>
#include <c10/core/GradMode.h>
#include <c10/core/StreamGuard.h>

#include "base/on_exit.h"
#include "gate/passage.h"
#include "gate/precision.h"

namespace torch_pool {
namespace {

/// Beside the pointwise ones. Convolutions are left out, because cuDNN chooses a plan for each
/// thread, and by the memory that is free. So are attention and all that draws random numbers.
constexpr std::array<std::string_view, 19> kRepeatable{"copy_",
                                                       "cat",
                                                       "index_select",
                                                       "gelu",
                                                       "mm",
                                                       "addmm",
                                                       "bmm",
                                                       "baddbmm",
                                                       "_softmax",
                                                       "_log_softmax",
                                                       "native_layer_norm",
                                                       "_fused_rms_norm",
                                                       "native_group_norm",
                                                       "native_batch_norm",
                                                       "cudnn_batch_norm",
                                                       "max_pool2d_with_indices",
                                                       "avg_pool2d",
                                                       "upsample_nearest2d",
                                                       "masked_fill_"};

/// While this lives, the thread's operators go straight to their kernels.
struct BelowAutograd {
  c10::impl::ForceDispatchKeyGuard keys{
      c10::default_included_set,
      c10::default_excluded_set | c10::autograd_dispatch_keyset_with_ADInplaceOrView};
  c10::AutoGradMode gradients{false};
};

/// All of a tensor but its memory.
class Layout {
 public:
  explicit Layout(const at::Tensor& tensor)
      : keys_(tensor.key_set()),
        type_(tensor.dtype()),
        sizes_(tensor.sizes()),
        strides_(tensor.strides()),
        offset_(tensor.storage_offset()),
        size_(tensor.storage().nbytes()) {}

  [[nodiscard]] Bytes size() const { return size_; }
  [[nodiscard]] at::Tensor over(c10::Storage storage) const {
    auto impl = c10::make_intrusive<c10::TensorImpl>(std::move(storage), keys_, type_);
    impl->set_sizes_and_strides(sizes_, strides_, offset_);
    return at::Tensor(std::move(impl));
  }

 private:
  c10::DispatchKeySet keys_;
  caffe2::TypeMeta type_;
  c10::DimVector sizes_, strides_;
  std::int64_t offset_;
  Bytes size_;
};

at::Tensor new_bytes(Bytes size, c10::Device device) {
  return at::empty({static_cast<std::int64_t>(size)}, at::device(device).dtype(c10::kByte));
}

at::Tensor snapshot_of(const at::Tensor& tensor) {
  const at::Tensor copy = new_bytes(tensor.storage().nbytes(), tensor.device());
  auto bytes = c10::make_intrusive<c10::TensorImpl>(c10::Storage(tensor.storage()), copy.key_set(),
                                                    copy.dtype());
  bytes->set_sizes_contiguous(copy.sizes());
  return Layout(tensor).over(copy.copy_(at::Tensor(std::move(bytes))).storage());
}

/// Null unless it is a new tensor that owns its memory.
OwnedBlock take_memory(const at::Tensor& tensor) {
  c10::DataPtr& pointer = tensor.storage().unsafeGetStorageImpl()->_mutable_data_ptr_no_checks();
  if (tensor.storage().use_count() > 1 || pointer.get_context() != pointer.get()) return nullptr;
  const c10::DeleterFnPtr deleter = pointer.get_deleter();
  return {pointer.release_context(), deleter};
}

class OperatorRecipe final : public Recipe {
 public:
  OperatorRecipe(Arguments arguments, c10::Device device)
      : arguments_(std::move(arguments)),
        stream_(c10::impl::VirtualGuardImpl(device.type()).getStream(device)) {}

  /// Lets go of the program's tensors. False if some are of a kind that cannot be made again.
  [[nodiscard]] bool take_over(const Call& call, c10::ArrayRef<c10::IValue> results) {
    c10::Stack& values = arguments_.values;
    if (arguments_.op.operator_name().name == "aten::copy_") {
      const at::Tensor& target = values.front().toTensor();
      overwrites_all_ =
          target.is_non_overlapping_and_dense() && target.nbytes() == target.storage().nbytes();
    }
    for (std::size_t at = 0; at < values.size(); ++at) {
      if (values[at].isTensor() && !take_over(values[at].toTensor(), at, std::nullopt))
        return false;
      if (!values[at].isTensorList()) continue;
      std::vector<at::Tensor> list = values[at].toTensorVector();
      for (std::size_t item = 0; item < list.size(); ++item) {
        if (!take_over(list[item], at, item)) return false;
      }
      values[at] = list;
    }
    for (std::size_t at = 0; at < results.size(); ++at) {
      if (!results[at].isTensor()) return false;
      if (is_large(results[at].toTensor())) results_.push_back(at);
    }
    return slots_.size() == call.operands.size();
  }

  [[nodiscard]] bool overwrites_all() const override { return overwrites_all_; }

  [[nodiscard]] std::vector<OwnedBlock> run(std::span<const Address> operands) const override {
    const BelowAutograd below;
    const c10::StreamGuard on_stream(stream_);
    // The offloader's lock keeps other threads from beginning a large operator meanwhile.
    const Precision before;
    if (precision_ != before) precision_.apply(before);
    const OnExit restore([&] {
      if (precision_ != before) before.apply(precision_);
    });
    c10::Stack stack = stack_for(operands);
    arguments_.op.redispatchBoxed(arguments_.keys, &stack);
    std::vector<OwnedBlock> blocks;
    blocks.reserve(results_.size());
    for (const std::size_t at : results_) blocks.push_back(take_memory(stack[at].toTensor()));
    return blocks;
  }

 private:
  /// Where a large tensor goes among the arguments.
  struct Slot {
    std::size_t argument;
    std::optional<std::size_t> item;
    Layout layout;
  };

  [[nodiscard]] bool take_over(at::Tensor& tensor, std::size_t argument,
                               std::optional<std::size_t> item) {
    if (!tensor.defined() || tensor.unsafeGetTensorImpl()->is_wrapped_number()) return true;
    const bool is_number = tensor.is_cpu() && tensor.dim() == 0 && !is_large(tensor);
    if (!is_dense(tensor) || (tensor.device() != stream_.device() && !is_number)) return false;
    if (is_large(tensor)) slots_.push_back({argument, item, Layout(tensor)});
    tensor = is_large(tensor) ? at::Tensor() : snapshot_of(tensor);
    return true;
  }

  [[nodiscard]] c10::Stack stack_for(std::span<const Address> operands) const {
    c10::Stack stack = arguments_.values;
    for (c10::IValue& value : stack) {
      if (value.isTensorList()) value = value.toTensorList().copy();
    }
    for (std::size_t at = 0; at < slots_.size(); ++at) {
      const auto& [argument, item, layout] = slots_[at];
      at::Tensor tensor =
          layout.over(operands[at] == Address{}
                          ? new_bytes(layout.size(), stream_.device()).storage()
                          : c10::Storage(c10::Storage::use_byte_size_t(), layout.size(),
                                         c10::DataPtr(to_pointer(operands[at]), stream_.device())));
      if (item) {
        stack[argument].toTensorList().set(*item, std::move(tensor));
      } else {
        stack[argument] = std::move(tensor);
      }
    }
    return stack;
  }

  Arguments arguments_;
  c10::Stream stream_;
  Precision precision_;
  std::vector<Slot> slots_;
  std::vector<std::size_t> results_;  ///< The places of the large ones.
  bool overwrites_all_ = false;
};

}  // namespace

bool is_repeatable(const c10::OperatorHandle& op) {
  constexpr std::string_view kPrefix = "aten::";
  const std::string_view name = op.operator_name().name;
  if (!name.starts_with(kPrefix) || op.hasTag(at::Tag::nondeterministic_seeded) ||
      op.hasTag(at::Tag::nondeterministic_bitwise) ||
      std::ranges::any_of(op.schema().arguments(), &c10::Argument::is_out)) {
    return false;
  }
  return op.hasTag(at::Tag::pointwise) ||
         std::ranges::count(kRepeatable, name.substr(kPrefix.size())) > 0;
}

std::unique_ptr<Recipe> make_recipe(Arguments arguments, const Call& call,
                                    c10::ArrayRef<c10::IValue> results) {
  const bool writes_other = std::ranges::any_of(call.operands, [&](const Operand& each) {
    return each.is_written && each.view != arguments.values.front().unsafeToTensorImpl();
  });
  if (writes_other || !results.front().isTensor()) return nullptr;
  const BelowAutograd below;
  auto recipe =
      std::make_unique<OperatorRecipe>(std::move(arguments), results.front().toTensor().device());
  try {
    return recipe->take_over(call, results) ? std::move(recipe) : nullptr;
  } catch (const c10::OutOfMemoryError&) {
    return nullptr;  // The job itself has not asked for that memory.
  }
}

}  // namespace torch_pool
