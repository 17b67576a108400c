#include "python/step_watcher.h"

#include <ATen/SequenceNumber.h>
#include <c10/core/GradMode.h>

#include "base/errors.h"
#include "gate/dispatch.h"
#include "gate/marks.h"

namespace torch_pool {
namespace {

/// Looking at Python's stack takes longer than launching a kernel. So it waits until this share of
/// the peak has been allocated, and the small blocks in between count for the place before.
constexpr Bytes kPeakPerLook = 512;

bool is_operator(const at::RecordFunction& function) {
  const std::string_view name = function.name();
  return function.scope() == at::RecordScope::FUNCTION &&
         name.find("::") != std::string_view::npos && !name.starts_with("autograd::");
}

std::uint64_t next_serial() {
  static std::atomic<std::uint64_t> count{0};
  return ++count;
}

}  // namespace

/// What one thread is doing.
struct StepWatcher::Thread {
  std::uint64_t serial = 0;  ///< Of the watcher that this is about.
  int functions = 0;         ///< How many it is inside: operators, custom and compiled functions.
  int operators = 0;
  StepLog::Call next{};  ///< What an allocation now would count for.
  std::optional<std::size_t> call{};
  Bytes unplaced = 0;  ///< Allocated since it last looked where it is.
  /// A new phase has begun, so the place before is no good guess.
  bool must_look = true;
  bool was_in_backward = false;
};

StepWatcher::StepWatcher(c10::Device device, Bytes live, Locate locate)
    : ProfilerStateBase(
          torch::profiler::impl::ProfilerConfig(torch::profiler::impl::ProfilerState::Disabled)),
      device_(device),
      serial_(next_serial()),
      locate_(std::move(locate)),
      log_(live) {}

void StepWatcher::add_earlier(c10::StorageImpl& storage) {
  log_.add_earlier(address_in(storage), storage.nbytes());
  if (!device_.is_cpu()) return;
  earlier_.emplace_back(address_in(storage),
                        c10::intrusive_ptr<c10::StorageImpl>::reclaim_copy(&storage));
}

void StepWatcher::start(const std::shared_ptr<StepWatcher>& watcher) {
  if (c10::ThreadLocalDebugInfo::get(c10::DebugInfoKind::PROFILER_STATE) != nullptr) {
    throw Error("explain_peak() cannot run inside PyTorch's profiler, or inside itself");
  }
  const auto enter = [](const at::RecordFunction& function) {
    if (StepWatcher* self = current()) self->enter(function);
    return std::unique_ptr<at::ObserverContext>();
  };
  const auto leave = [](const at::RecordFunction& function, at::ObserverContext* /*none*/) {
    if (StepWatcher* self = current()) self->leave(function);
  };
  c10::ThreadLocalDebugInfo::_push(c10::DebugInfoKind::PROFILER_STATE, watcher);
  watcher->callback_ =
      at::addThreadLocalCallback(at::RecordFunctionCallback(enter, leave).needsOutputs(true));
}

StepLog StepWatcher::stop(bool has_failed) {
  if (current() != this) throw Error("explain_peak() must end on the thread that began it");
  end_call(thread());
  at::removeCallback(callback_);
  c10::ThreadLocalDebugInfo::_pop(c10::DebugInfoKind::PROFILER_STATE);
  const Lock lock(mutex_);
  // Work that the block has started, such as a collective's callback, may still know the watcher.
  is_stopped_ = true;
  notice_earlier_frees(lock);
  earlier_.clear();
  if (has_failed) log_.end_in_failure();
  return log_;
}

StepWatcher* StepWatcher::current() {
  return dynamic_cast<StepWatcher*>(
      c10::ThreadLocalDebugInfo::get(c10::DebugInfoKind::PROFILER_STATE));
}

StepWatcher::Thread& StepWatcher::thread() const {
  thread_local Thread state;
  if (state.serial != serial_) state = {.serial = serial_};
  return state;
}

void StepWatcher::enter(const at::RecordFunction& function) {
  Thread& caller = thread();
  if (function.scope() == at::RecordScope::BACKWARD_FUNCTION) {
    end_call(caller);
    caller.next.node = function.name();
    caller.next.sequence = function.seqNr();
  } else if (function.scope() != at::RecordScope::FUNCTION) {
    caller.must_look = true;  // Such as an optimizer's step.
  } else {
    // Gradients are off inside a custom function, whatever its caller needs.
    if (caller.functions++ == 0 || c10::GradMode::is_enabled()) {
      const bool before = std::exchange(caller.next.needs_gradients, c10::GradMode::is_enabled());
      caller.must_look = caller.must_look || before != caller.next.needs_gradients;
    }
    if (is_operator(function) && caller.operators++ == 0) {
      end_call(caller);
      caller.next.name = function.name();
    }
  }
}

void StepWatcher::leave(const at::RecordFunction& function) {
  Thread& caller = thread();
  if (function.scope() != at::RecordScope::FUNCTION) {
    caller.must_look = caller.must_look || function.scope() == at::RecordScope::USER_SCOPE;
    return;
  }
  --caller.functions;
  if (!is_operator(function)) return;
  if (const std::optional<std::size_t> call = caller.call) {
    const bool only_allocates = std::string_view(function.name()).starts_with("aten::empty");
    const Lock lock(mutex_);
    for (const c10::IValue& result : function.outputs()) {
      describe(lock, result, *call, only_allocates ? "" : function.name());
    }
  }
  if (--caller.operators > 0) return;
  end_call(caller);
  caller.next.name.clear();
}

// NOLINTNEXTLINE(misc-no-recursion): a list of tensors holds no further list.
void StepWatcher::describe(const Lock& lock, const c10::IValue& result, std::size_t call,
                           const char* maker) {
  if (result.isTensorList()) {
    for (const c10::IValue& each : result.toListRef()) describe(lock, each, call, maker);
  }
  if (!result.isTensor()) return;
  const c10::TensorImpl& tensor = *result.unsafeToTensorImpl();
  if (!tensor.has_storage() || tensor.is_nested() || tensor.is_python_dispatch()) return;
  c10::StorageImpl& storage = *tensor.unsafe_storage().unsafeGetStorageImpl();
  if (storage.device() != device_ || tensor.numel() * tensor.itemsize() != storage.nbytes()) return;
  log_.describe(address_in(storage), call, tensor.sizes(),
                c10::toString(tensor.dtype().toScalarType()), maker);
}

std::size_t StepWatcher::call_of(const Lock& /*lock*/, Thread& caller) {
  if (caller.call) return *caller.call;
  const bool in_backward = is_in_backward();
  caller.must_look =
      std::exchange(caller.was_in_backward, in_backward) != in_backward || caller.must_look;
  if (!in_backward) {
    caller.next.node.clear();
    caller.next.sequence = static_cast<std::int64_t>(at::sequence_number::peek());
  }
  return caller.call.emplace(log_.add_call(caller.next));
}

void StepWatcher::end_call(Thread& caller) {
  const std::optional<std::size_t> call = std::exchange(caller.call, std::nullopt);
  if (!call) return;
  if (const Lock lock(mutex_);
      is_stopped_ || (!caller.must_look && caller.unplaced < log_.peak() / kPeakPerLook)) {
    return;
  }
  caller.unplaced = 0;
  caller.must_look = false;
  caller.next.site = locate_();
  const Lock lock(mutex_);
  log_.call(*call).site = caller.next.site;
}

void StepWatcher::reportMemoryUsage(void* pointer, std::int64_t change, std::size_t live,
                                    std::size_t /*held*/, c10::Device device) {
  if (device != device_) return;
  // The CPU's allocator counts only the blocks that it has reported, to this watcher or another.
  const std::optional<Bytes> total = device.is_cpu() ? std::nullopt : std::optional(live);
  const Lock lock(mutex_);
  if (is_stopped_) return;
  if (change < 0) return log_.free(from_pointer<Address>(pointer), is_in_backward(), total);
  const auto size = static_cast<Bytes>(change);
  if (size >= log_.peak() / kPeakPerLook) notice_earlier_frees(lock);
  Thread& caller = thread();
  caller.unplaced += size;
  log_.allocate(from_pointer<Address>(pointer), size, call_of(lock, caller), total);
}

void StepWatcher::reportOutOfMemory(std::int64_t size, std::size_t /*live*/, std::size_t /*held*/,
                                    c10::Device device) {
  const Lock lock(mutex_);
  if (device != device_ || is_stopped_) return;
  Thread& caller = thread();
  caller.must_look = true;
  log_.fail(static_cast<Bytes>(size), call_of(lock, caller));
}

void StepWatcher::notice_earlier_frees(const Lock& /*lock*/) {
  std::erase_if(earlier_, [&](const auto& each) {
    if (!each.second.expired()) return false;
    if (log_.is_earlier(each.first)) log_.free(each.first, is_in_backward(), std::nullopt);
    return true;
  });
}

}  // namespace torch_pool
