#include "gate/passage.h"

#include <ATen/SparseCsrTensorImpl.h>
#include <ATen/SparseTensorImpl.h>
#include <c10/core/GradMode.h>

#include "gate/dispatch.h"
#include "gate/release.h"

namespace torch_pool {
namespace {

bool is_plain(const c10::TensorImpl& tensor) {
#if !TP_TORCH_AT_LEAST(13)
  if (tensor.has_named_tensor_meta()) return false;
#endif
  return typeid(tensor) == typeid(c10::TensorImpl) && !tensor.is_python_dispatch();
}

/// Of a tensor that needs gradients. A linear layer's product gets a view of its weight.
bool is_weight(const at::Tensor& tensor) {
  return tensor.is_view() ? tensor._base().is_leaf() : tensor.is_leaf();
}

bool can_be_tracked(const Operand& operand) {
  return static_cast<const c10::StorageImpl*>(operand.storage)->nbytes() >= Offloading::kSmallest;
}

}  // namespace

std::vector<at::Tensor> parts_of(const c10::TensorImpl& tensor) {
  if (const auto* listed = dynamic_cast<const at::SparseTensorImpl*>(&tensor)) {
    return {listed->indices(), listed->values()};
  }
  if (const auto* packed = dynamic_cast<const at::SparseCsrTensorImpl*>(&tensor)) {
    return {packed->compressed_indices(), packed->plain_indices(), packed->values()};
  }
  return {};
}

// NOLINTNEXTLINE(misc-no-recursion): a list holds tensors, and the parts of a sparse one are dense.
void for_each_storage(const c10::IValue& value, c10::function_ref<void(c10::StorageImpl&)> visit) {
  if (value.isList()) {
    for (const c10::IValue& each : value.toListRef()) for_each_storage(each, visit);
  }
  if (!value.isTensor()) return;
  const c10::TensorImpl& tensor = *value.unsafeToTensorImpl();
  if (auto* const storage = tensor.unsafe_storage().unsafeGetStorageImpl()) return visit(*storage);
  for (const at::Tensor& part : parts_of(tensor)) for_each_storage(part, visit);
}

bool is_dense(const at::Tensor& tensor) {
  return is_plain(*tensor.unsafeGetTensorImpl()) && tensor.has_storage() &&
         !tensor._is_zerotensor();
}

bool is_large(const at::Tensor& tensor) {
  return tensor.defined() && tensor.has_storage() &&
         tensor.storage().nbytes() >= Offloading::kSmallest;
}

std::optional<Operand> operand_of(const c10::TensorImpl& tensor) {
  c10::StorageImpl* const storage = tensor.unsafe_storage().unsafeGetStorageImpl();
  if (storage == nullptr || address_in(*storage) == Address{}) return std::nullopt;
  Operand operand{storage, address_in(*storage), {0, storage->nbytes()}};
  if (!is_plain(tensor) || tensor.numel() == 0) return operand;
  std::int64_t last = 0;
  for (std::int64_t at = 0; at < tensor.dim(); ++at) {
    last += (tensor.sizes()[at] - 1) * tensor.strides()[at];
  }
  const Bytes unit = tensor.itemsize();
  const Part part{static_cast<Bytes>(tensor.storage_offset()) * unit,
                  static_cast<Bytes>(last + 1) * unit};
  if (operand.part.contains(part)) operand.part = part;
  return operand;
}

// NOLINTNEXTLINE(bugprone-exception-escape): with no results, nothing is made again.
Passage::~Passage() {
  for (Leg& leg : legs_) leg.gate->offloader().abandon(leg.call);
}

Passage::Leg* Passage::leg_for(c10::Device device) {
  DeviceGate* const gate = DeviceGate::up_for(device);
  if (gate == nullptr) return nullptr;
  auto* const found = std::ranges::find(legs_, gate, &Leg::gate);
  if (found != legs_.end()) return found;
  return &legs_.emplace_back(Leg{gate, {.kind = kind_, .name = name_}});
}

void Passage::add_argument(c10::IValue& argument, bool is_written) {
  if (argument.isTensor()) return add_tensor(argument.toTensor(), is_written, &argument);
  if (!argument.isList()) return;
  for (const c10::IValue& each : argument.toListRef()) {
    if (each.isTensor()) add_tensor(each.toTensor(), is_written, nullptr);
  }
}

// NOLINTNEXTLINE(misc-no-recursion): the parts of a sparse tensor are dense.
void Passage::add_tensor(const at::Tensor& tensor, bool is_written, c10::IValue* argument) {
  const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  if (!impl.unsafe_storage()) {
    for (const at::Tensor& part : parts_of(impl)) add_tensor(part, true, nullptr);
    return;
  }
  Leg* const leg = leg_for(impl.unsafe_storage().device());
  std::optional<Operand> operand = leg != nullptr ? operand_of(impl) : std::nullopt;
  if (!operand) return;
  Call& call = leg->call;
  const c10::ScalarType type = tensor.scalar_type();
  call.all_bytes += operand->part.size;
  call.reads_device = call.reads_device || !is_written;
  call.has_indices = call.has_indices || type == c10::kLong || type == c10::kInt;
  operand->is_trained = impl.requires_grad();
  call.needs_gradients = call.needs_gradients || operand->is_trained;
  if (!can_be_tracked(*operand)) {
    if (call.anchor == 0 && operand->is_trained && is_weight(tensor))
      call.anchor = raw(operand->start);
    return;
  }
  operand->view = tensor.unsafeGetTensorImpl();
  operand->is_written = is_written;
  operand->is_in_list = argument == nullptr;
  // Some operators write to vectors without saying so, as batch norm does to its statistics.
  operand->may_be_copy = takes_copies_ && is_plain(impl) && impl.dim() >= 2;
  call.operands.push_back(*std::move(operand));
  leg->arguments.push_back(argument);
}

bool Passage::wants_recipe() const {
  return legs_.size() == 1 && legs_.front().gate->offloader().keeps_recipes() &&
         c10::GradMode::is_enabled();
}

void Passage::add_recipe(Arguments arguments, c10::ArrayRef<c10::IValue> results) {
  Leg& leg = legs_.front();
  const auto is_watched = [](const Operand& each) { return each.value != nullptr; };
  if (legs_.size() > 1 || leg.results.empty() || leg.gate->guard().pool().captures().any() ||
      !std::ranges::all_of(leg.call.operands, is_watched)) {
    return;
  }
  leg.call.recipe = make_recipe(std::move(arguments), leg.call, results);
}

void Passage::begin() {
  first_serial_ = Inventory::next_serial();
  if (legs_.empty()) return;
  if (kind_ == Call::Kind::computes) inside_.emplace(legs_.front().gate->guard().runtime());
  for (Leg& leg : legs_) {
    Call& call = leg.call;
    if (call.operands.empty() && call.anchor == 0) continue;
    const DeviceGate::Backend& backend = leg.gate->backend();
    call.stream = stream_ ? backend.stream_named(*stream_) : backend.current_stream();
    call.is_backward = is_in_backward();
    call.action = action_ + (call.is_backward ? 1 : 0);
    leg.gate->offloader().begin(call);
    for (std::size_t at = 0; at < call.operands.size(); ++at) {
      const Operand& operand = call.operands[at];
      if (operand.copy) substitute(*leg.arguments[at], operand.substitute);
    }
  }
}

void Passage::substitute(c10::IValue& argument, Address start) {
  const at::Tensor& original = argument.toTensor();
  const c10::Storage storage(c10::Storage::use_byte_size_t(), original.storage().nbytes(),
                             c10::DataPtr(to_pointer(start), original.device()));
  substitutes_.push_back({storage, original.storage()});
  auto impl = c10::make_intrusive<c10::TensorImpl>(c10::Storage(storage), original.key_set(),
                                                   original.dtype());
  impl->set_sizes_and_strides(original.sizes(), original.strides(), original.storage_offset());
  // Some operators choose their kernels by it.
  if (original.requires_grad()) impl->set_requires_grad(true);
  argument = at::Tensor(std::move(impl));
}

// NOLINTNEXTLINE(misc-no-recursion): a list of tensors holds no further list.
void Passage::add_result(const c10::IValue& result, bool is_in_list) {
  if (result.isTensorList()) {
    for (const c10::IValue& each : result.toListRef()) add_result(each, true);
  }
  if (!result.isTensor() || kind_ == Call::Kind::unknown) return;
  std::optional<Operand> made = operand_of(*result.unsafeToTensorImpl());
  if (!made || !can_be_tracked(*made)) return;
  made->view = result.unsafeToTensorImpl();
  made->is_in_list = is_in_list;
  Leg* const leg = leg_for(static_cast<c10::StorageImpl*>(made->storage)->device());
  if (leg == nullptr) return;
  if (!stream_) leg->call.stream = leg->gate->backend().current_stream();
  leg->results.push_back(*std::move(made));
}

void Passage::end() {
  for (const auto& [copy, original] : std::exchange(substitutes_, {})) {
    if (copy.use_count() == 1) continue;
    // The operator has returned a view of it, without saying so in its schema.
    c10::StorageImpl& storage = *original.unsafeGetStorageImpl();
    DeviceGate::expose(storage);
    copy.set_data_ptr_noswap(c10::InefficientStdFunctionContext::makeDataPtr(
        to_pointer(address_in(storage)), [kept = original](void* /*memory*/) {}, storage.device()));
  }
  inside_.reset();
  for (Leg& leg : legs_) {
    leg.call.first_serial = first_serial_;
    leg.gate->offloader().end(leg.call, leg.results);
  }
}

}  // namespace torch_pool
