// Allocating and freeing tensors.

#include "torch/allocator.h"

#include <c10/core/impl/GPUTrace.h>

#include "arena/thread_state.h"
#include "base/process.h"
#include "gate/checked_call.h"
#include "torch/callers.h"
#include "torch/pinned.h"

namespace torch_pool {
namespace {

void delete_pointer(void* pointer) { Allocator::get().raw_delete(pointer); }

enum class Change : std::int8_t { freed = -1, allocated = 1 };

/// Whether PyTorch reports to a tool: its stream sanitizer, or the debugging mode, which turns that
/// on too. A hit has this one branch for both.
bool is_traced() { return c10::impl::GPUTrace::get_trace() != nullptr; }

/// False if only the debugging mode has turned those reports on.
std::atomic<bool> has_sanitizer{true};

void tell_sanitizer(void* pointer, Change change) {
  if (!is_traced() || !has_sanitizer) return;
  const c10::impl::PyInterpreter& tracer = *c10::impl::GPUTrace::get_trace();
  const std::uintptr_t address = raw(from_pointer<Address>(pointer));
  change == Change::allocated ? tracer->trace_gpu_memory_allocation(c10::kCUDA, address)
                              : tracer->trace_gpu_memory_deallocation(c10::kCUDA, address);
}

void tell_profiler(const Receipt& receipt, Change change, c10::DeviceIndex device) {
  c10::reportMemoryUsageToProfiler(
      to_pointer(receipt.block.start),
      static_cast<std::int64_t>(receipt.block.size) * static_cast<std::int64_t>(change),
      receipt.live, receipt.held, {c10::kCUDA, device});
}

[[gnu::noinline]] Receipt allocate_traced(Pool& pool, const Request& request) {
  const Receipt receipt =
      DeviceGate::is_debugging()
          ? CheckedCall::allocate(*DeviceGate::of({c10::kCUDA, device_of(pool)}), request)
          : pool.allocate(request);
  tell_sanitizer(to_pointer(receipt.block.start), Change::allocated);
  return receipt;
}

[[gnu::noinline]] std::optional<Receipt> free_traced(Pool& pool, Address address,
                                                     const Origin* origin) {
  DebugAllocator* const debugger = debugger_of(pool);
  std::optional<Receipt> receipt =
      debugger != nullptr ? debugger->free(address, origin) : std::nullopt;
  if (!receipt) receipt = pool.free(address, origin);
  if (receipt) tell_sanitizer(to_pointer(address), Change::freed);
  return receipt;
}

}  // namespace

Allocator::Allocator() : CUDAPluggableAllocator(nullptr, nullptr) {}

Allocator& Allocator::get() {
  static auto* const instance = new Allocator;
  return *instance;
}

void Allocator::note_stock() {
  // PyTorch checks a `backend:` option against whichever allocator is in place when it first reads
  // its options, so that has to happen before the swap.
  std::ignore = allocator_options();
  if (caching::get()->name() == "native") stock_ = caching::get();
}

void Allocator::finish_install() {
  // `torch.accelerator` looks in a second registry, where later releases put theirs at priority 1.
  c10::SetAllocator(c10::kCUDA, caching::get(), 2);
  install_pinned_allocator();
  libraries_.start();
}

void Allocator::configure(const Configurator::Change& change) {
  const bool was_paging = devices_.settings().virtual_memory;
  devices_.configure(change);
  const bool is_paging = devices_.settings().virtual_memory;
  // Pages that exist stay in use when virtual memory is turned off.
  const bool has_pages = std::ranges::any_of(devices_.pools(), &Pool::has_ever_mapped);
  if (is_paging != was_paging && (is_paging || !has_pages)) libraries_.tell(is_paging);
}

void Allocator::stop_telling_sanitizer() { has_sanitizer = false; }

void Allocator::init(int /*device_count*/) { devices_.open(); }

Request Allocator::request_for(Stream stream, size_t size) const {
  return {size, {stream}, this_thread.backing, this_thread.region, libraries_.plain_for()};
}

void* Allocator::serve(Device device, Stream stream, size_t size) {
  if (uncached_.is_on()) [[unlikely]] {
    void* const pointer = uncached_.allocate(size);
    tell_sanitizer(pointer, Change::allocated);
    return pointer;
  }
  const std::unique_ptr<Origin> origin = recorder_.origin(Recorder::Detail::STATE);
  this_thread.last_device = static_cast<unsigned char>(device);
  Pool& pool = devices_.pool(device);
  Request request = request_for(stream, size);
  request.caller.origin = origin.get();
  if (request.region != nullptr || pool.routes_into_region()) [[unlikely]] {
    request.process_wide = is_process_wide(size);
  }
  const Receipt receipt = is_traced() ? allocate_traced(pool, request) : pool.allocate(request);
  tell_profiler(receipt, Change::allocated, device);
  return to_pointer(receipt.block.start);
}

inline void* Allocator::allocate_on(Device device, Stream stream, size_t size) {
  try {
    return size > 0 ? serve(device, stream, size) : nullptr;
  } catch (const OutOfMemory& error) {
    raise(error);
  }
}

c10::DataPtr Allocator::allocate(size_t size) {
  const Device device = devices_.current();
  return own(allocate_on(device, devices_.current_stream(device), size), device);
}

void* Allocator::raw_alloc(size_t size) {
  const Device device = devices_.current();
  return allocate_on(device, devices_.current_stream(device), size);
}

void* Allocator::raw_alloc_with_stream(size_t size, cudaStream_t stream) {
  const Device device = devices_.current();
  return allocate_on(device, devices_.stream_named(device, stream), size);
}

c10::DataPtr Allocator::own(void* pointer, Device device) {
  return {pointer, pointer, delete_pointer, {c10::kCUDA, device}};
}

c10::DeleterFnPtr Allocator::raw_deleter() const { return delete_pointer; }

void Allocator::raw_delete(void* pointer) {
  TORCH_CHECK(try_delete(pointer), "invalid device pointer: ", pointer,
              " was freed already, or does not come from torch_pool");
}

bool Allocator::try_delete(void* pointer) {
  if (pointer == nullptr || in_forked_child()) return true;
  const std::unique_ptr<Origin> origin = recorder_.origin(Recorder::Detail::ALL);
  const auto pools = devices_.pools();
  std::size_t device = pools.size() > 1 ? this_thread.last_device : 0;
  for (std::size_t tried = 0; tried < pools.size(); ++tried, ++device) {
    if (device >= pools.size()) device = 0;
    Pool& pool = *pools[device];
    const auto address = from_pointer<Address>(pointer);
    if (const auto receipt = is_traced() ? free_traced(pool, address, origin.get())
                                         : pool.free(address, origin.get())) [[likely]] {
      tell_profiler(*receipt, Change::freed, static_cast<Device>(device));
      return true;
    }
  }
  if (!uncached_.free(pointer)) return false;
  tell_sanitizer(pointer, Change::freed);
  return true;
}

void Allocator::recordStream(const c10::DataPtr& pointer, c10::cuda::CUDAStream stream) {
  if (pointer.get() == nullptr || !pointer.device().is_cuda()) return;
  if (pointer.get_deleter() == delete_pointer) {
    try_record_stream(pointer, stream);
    return;
  }
  // Someone else's pointer may still be a view of the pool's memory, as from `DevicePtr`.
  const Use use = devices_.use_of(stream);
  for (const auto& pool : devices_.pools()) {
    const auto address = from_pointer<Address>(pointer.get());
    DebugAllocator* const debugger = debugger_of(*pool);
    if (debugger != nullptr && debugger->record_stream(address, *use.driver, use.stream)) return;
    pool->record_stream_within(address, *use.driver, use.stream);
  }
}

bool Allocator::try_record_stream(const c10::DataPtr& pointer, c10::cuda::CUDAStream stream) {
  const Use use = devices_.use_of(stream);
  const auto record_in = [&](Pool* pool) {
    const auto address = from_pointer<Address>(pointer.get_context());
    DebugAllocator* const debugger = debugger_of(*pool);
    return (debugger != nullptr && debugger->record_stream(address, *use.driver, use.stream)) ||
           pool->record_stream(address, *use.driver, use.stream);
  };
  // Some callers relabel a pointer with another device.
  return record_in(&devices_.pool(pointer.device().index())) ||
         std::ranges::any_of(devices_.pools(), record_in) || uncached_.has(pointer.get_context());
}

void Allocator::emptyCache(c10::MempoolId_t id) {
  if (in_forked_child()) return;
  const std::unique_ptr<Origin> origin = recorder_.origin(Recorder::Detail::ALL);
  for (const auto& pool : devices_.pools()) {
    const Stream stream = devices_.stream_if_started(device_of(*pool));
    devices_.guard(device_of(*pool))->in_flight().collect_all();
    if (DebugAllocator* debugger = debugger_of(*pool)) debugger->empty_quarantine();
    const auto trim = [&] { pool->trim({stream, origin.get()}, id); };
    // One pool is emptied by its `MemPool`'s destructor, where an exception would abort.
    id == kMainPool ? trim() : static_cast<void>(pool->driver().attempt(trim));
  }
}

double Allocator::getMemoryFraction(Device device) {
  Pool& pool = devices_.pool(device);
  const Quantity budget = pool.settings().budget.value_or(Quantity{0, 1});
  const auto capacity = static_cast<double>(pool.driver().traits().capacity);
  return std::min(1.0, budget.share + (static_cast<double>(budget.bytes) / capacity));
}

void Allocator::setMemoryFraction(double fraction, Device device) {
  TORCH_CHECK(fraction >= 0 && fraction <= 1, "invalid fraction: ", fraction,
              ". Please set within [0, 1].");
  devices_.guard(device)->configure(
      [&](Settings& settings) { settings.budget = budget_of(fraction); },
      devices_.stream_if_started(device));
}

void Allocator::cacheInfo(Device device, size_t* largest) {
  *largest =
      std::max(*largest, devices_.pool(device).largest_request(devices_.current_stream(device)));
}

void Allocator::attachOutOfMemoryObserver(caching::OutOfMemoryObserver observer) {
  const std::scoped_lock lock(mutex_);
  observers_.push_back(std::move(observer));
}

void Allocator::raise(const OutOfMemory& error) {
  const Shortage& shortage = error.shortage();
  c10::reportOutOfMemoryToProfiler(static_cast<std::int64_t>(shortage.requested), shortage.live,
                                   shortage.held,
                                   {c10::kCUDA, static_cast<Device>(shortage.device)});
  // Observers take the GIL and may take a snapshot, so they run on a copy, unlocked.
  const auto copy_of = [&](const auto& observers) {
    const std::scoped_lock lock(mutex_);
    return observers;
  };
  for (const auto& observer : copy_of(observers_)) {
    observer(shortage.device, shortage.requested, shortage.most(), shortage.device_free);
  }
#if TP_TORCH_AT_LEAST(12)
  if (caching::CUDAAllocatorConfig::throw_on_cudamalloc_oom() &&
      shortage.requested > surplus(shortage.limit, shortage.held)) {
    for (const auto& observer : copy_of(rejection_observers_)) {
      observer(shortage.device, shortage.requested, shortage.held, shortage.capacity);
    }
  }
#endif
  C10_THROW_ERROR(OutOfMemoryError, error.what());
}

#if TP_TORCH_AT_LEAST(12)
void Allocator::attachOomRejectionObserver(caching::OomRejectionObserver observer) {
  const std::scoped_lock lock(mutex_);
  rejection_observers_.push_back(std::move(observer));
}
#endif

#if TP_TORCH_AT_LEAST(13)
c10::DataPtr Allocator::allocateWithAddress(size_t size, void* address) {
  const Device device = devices_.current();
  if (size == 0) return own(nullptr, device);
  const std::unique_ptr<Origin> origin = recorder_.origin(Recorder::Detail::STATE);
  const Request request{
      size, {devices_.current_stream(device), origin.get()}, Backing::paged, this_thread.region};
  tell_profiler(devices_.pool(device).allocate_at(from_pointer<Address>(address), request),
                Change::allocated, device);
  tell_sanitizer(address, Change::allocated);
  return own(address, device);
}
#endif

}  // namespace torch_pool
