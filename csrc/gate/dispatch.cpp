#include "gate/dispatch.h"

#include <ATen/core/dispatch/Dispatcher.h>

#include "base/on_exit.h"
#include "base/process.h"
#include "gate/checked_call.h"
#include "gate/watched_use.h"

// Its header would bring in most of autograd.
namespace torch::autograd {
TORCH_API int get_current_graph_task_id();
}

namespace torch_pool {
namespace {

using c10::DispatchKey;

std::atomic<bool> has_new_operators{true};
/// What an operator that computes calls in turn is its own affair.
thread_local bool is_computing = false;

bool is_own(const c10::OperatorHandle& op) { return op.operator_name().name.starts_with("aten::"); }

bool is_tensor(const c10::Argument& argument) {
  return argument.type()->str().find("Tensor") != std::string::npos;
}

bool has_kernel_for_any(const c10::OperatorHandle& op, std::initializer_list<DispatchKey> keys) {
  return std::ranges::any_of(keys,
                             [&](DispatchKey key) { return op.hasKernelForDispatchKey(key); });
}

/// Empty if it touches no memory, or is taken apart before it comes to the gate.
std::optional<Call::Kind> kind_of(const c10::OperatorHandle& op) {
  const auto is_view = [](const c10::Argument& result) {
    return result.alias_info() != nullptr && !result.alias_info()->isWrite();
  };
  const bool has_own_kernel = has_kernel_for_any(
      op, {DispatchKey::CUDA, DispatchKey::CPU, DispatchKey::SparseCUDA, DispatchKey::SparseCsrCUDA,
           DispatchKey::QuantizedCUDA, DispatchKey::NestedTensorCUDA});
  const bool has_dense_kernel = has_kernel_for_any(op, {DispatchKey::CUDA, DispatchKey::CPU});
  const bool is_composite =
      has_kernel_for_any(op, {DispatchKey::CompositeExplicitAutograd,
                              DispatchKey::CompositeExplicitAutogradNonFunctional});
  const std::string& name = op.operator_name().name;
  if (!is_own(op) || name == "aten::_lazy_clone") {
    // It may get its kernels later. One with no tensors needs the gate's dispatch key for itself.
    return std::ranges::any_of(op.schema().arguments(), is_tensor)
               ? std::optional(Call::Kind::unknown)
               : std::nullopt;
  }
  if (std::ranges::any_of(op.schema().returns(), is_view)) return std::nullopt;
  if (op.hasKernelForDispatchKey(DispatchKey::BackendSelect)) return Call::Kind::delegates;
  if (has_dense_kernel || name == "aten::copy_") return Call::Kind::computes;
  return has_own_kernel || is_composite ? std::optional(Call::Kind::delegates) : std::nullopt;
}

/// False for one that may ask which storage a tensor has, as `set_` and `is_set_to` do.
bool takes_copies(const c10::OperatorHandle& op) {
  return !op.hasTag(at::Tag::inplace_view) && std::ranges::any_of(op.schema().returns(), is_tensor);
}

/// False for one that only looks at a tensor's storage, or changes how the tensor lies in it.
bool touches_bytes(const c10::OperatorHandle& op) {
  const std::string& name = op.operator_name().name;
  return !op.hasTag(at::Tag::inplace_view) && name != "aten::record_stream" &&
         name != "aten::is_set_to";
}

/// Batch norm writes to its statistics without saying so.
bool is_written(const c10::Argument& argument) {
  const c10::AliasInfo* const alias = argument.alias_info();
  return alias != nullptr ? alias->isWrite() : argument.name().starts_with("running_");
}

class GateKernel final : public c10::OperatorKernel {
 public:
  GateKernel(const c10::OperatorHandle& op, Call::Kind kind, DispatchKey key)
      : name_(op.operator_name().name),
        model_{kind, name_, std::hash<c10::OperatorName>{}(op.operator_name())},
        takes_copies_(takes_copies(op)),
        is_repeatable_(kind == Call::Kind::computes && is_repeatable(op)),
        is_watched_(kind != Call::Kind::delegates && touches_bytes(op)),
        below_(c10::DispatchKeySet::FULL_AFTER, key) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
    if (!DeviceGate::any_watches() || !is_watched_ || is_computing) return pass(op, keys, stack);
    WatchedUse use;
    for (const auto& each : torch::jit::last(*stack, op.schema().arguments().size())) use.add(each);
    use.begin(model_.kind == Call::Kind::computes);
    pass(op, keys, stack);
  }

 private:
  /// Takes the call past the debugging allocators.
  void check(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
    if (has_new_operators.load(std::memory_order_relaxed)) intercept_operators();
    const bool is_foreign = model_.kind == Call::Kind::unknown;
    CheckedCall call(is_foreign ? Site::Kind::foreign_call : Site::Kind::own_operator, name_);
    const std::vector<c10::Argument>& arguments = op.schema().arguments();
    const std::size_t first = stack->size() - arguments.size();
    for (std::size_t at = 0; at < arguments.size(); ++at) {
      call.add((*stack)[first + at], is_foreign || is_written(arguments[at]));
    }
    call.begin();
    op.redispatchBoxed(keys & below_, stack);
    for (std::size_t at = first; is_foreign && at < stack->size(); ++at)
      call.add((*stack)[at], true);
    call.end();
  }

  /// Takes the call past the offloaders.
  void pass(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
    if (DeviceGate::is_debugging() && is_watched_ && CheckedCall::is_wanted()) {
      return check(op, keys, stack);
    }
    if (!DeviceGate::any_is_up() || is_computing || Offloader::is_running() || in_forked_child()) {
      return op.redispatchBoxed(keys & below_, stack);
    }
    if (has_new_operators.load(std::memory_order_relaxed)) intercept_operators();
    Passage passage(model_, takes_copies_);
    const std::vector<c10::Argument>& arguments = op.schema().arguments();
    const std::size_t first = stack->size() - arguments.size();
    for (std::size_t at = 0; at < arguments.size(); ++at) {
      c10::IValue& value = (*stack)[first + at];
      passage.add_argument(value, is_written(arguments[at]));
      if (value.isStream() && is_own(op)) passage.set_stream(value.toStream());
    }
    std::optional<Arguments> kept;
    if (is_repeatable_ && passage.wants_recipe()) {
      kept = {op, keys & below_, torch::jit::last(*stack, arguments.size()).vec()};
    }
    passage.begin();
    {
      is_computing = model_.kind == Call::Kind::computes;
      const OnExit done([] { is_computing = false; });
      op.redispatchBoxed(keys & below_, stack);
      const auto results = torch::jit::last(*stack, stack->size() - first);
      for (const c10::IValue& result : results) passage.add_result(result);
      if (kept) passage.add_recipe(*std::move(kept), results);
    }
    passage.end();
  }

  std::string name_;
  Call model_;
  bool takes_copies_;
  bool is_repeatable_;
  bool is_watched_;
  c10::DispatchKeySet below_;
};

/// It runs under the dispatcher's lock, so it only leaves a note.
struct Listener final : c10::OpRegistrationListener {
  void onOperatorRegistered(const c10::OperatorHandle& /*op*/) override {
    has_new_operators = true;
  }
  void onOperatorDeregistered(const c10::OperatorHandle& /*op*/) override {}
};

}  // namespace

// A kernel may be added while other threads dispatch, but not removed. So they stay for good.
void intercept_operators() {
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  static auto* const handles = new std::vector<c10::RegistrationHandleRAII>;
  static auto* const seen = new std::unordered_set<c10::OperatorName>;
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  if (handles->empty())
    handles->push_back(dispatcher.addRegistrationListener(std::make_unique<Listener>()));
  if (!has_new_operators.exchange(false)) return;
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const std::optional<c10::OperatorHandle> op =
        seen->contains(name) ? std::nullopt : dispatcher.findSchema(name);
    const std::optional<Call::Kind> kind =
        op && seen->insert(name).second ? kind_of(*op) : std::nullopt;
    if (!kind) continue;
    // Operators that make tensors have that key already. Nearly every call has the other one too.
    const bool is_taken = op->hasKernelForDispatchKey(DispatchKey::BackendSelect);
    const DispatchKey key = is_taken ? DispatchKey::ADInplaceOrView : DispatchKey::BackendSelect;
    if (op->hasKernelForDispatchKey(key) || (is_taken && !is_own(*op))) continue;
    auto kernel =
        c10::KernelFunction::makeFromBoxedFunctor(std::make_unique<GateKernel>(*op, *kind, key));
    handles->push_back(dispatcher.registerImpl(name, key, std::move(kernel), std::nullopt, nullptr,
                                               "torch_pool's gate"));
  }
}

bool is_in_backward() { return torch::autograd::get_current_graph_task_id() != -1; }

}  // namespace torch_pool
