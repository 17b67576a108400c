// Allocating and freeing tensors.

#include "torch/allocator.h"

#include <c10/core/impl/GPUTrace.h>

#include "arena/thread_state.h"
#include "base/process.h"
#include "torch/callers.h"

namespace torch_pool {
namespace {

void delete_pointer(void* pointer) { Allocator::get().raw_delete(pointer); }

/// The default stream's handle is null. Asking PyTorch for that would take a twentieth of a hit.
cudaStream_t current_handle(c10::DeviceIndex device) {
  const c10::cuda::CUDAStream stream = c10::cuda::getCurrentCUDAStream(device);
  return stream.id() == 0 ? nullptr : stream.stream();
}

enum class Change : std::int8_t { freed = -1, allocated = 1 };

void tell_sanitizer(void* pointer, Change change) {
  const c10::impl::PyInterpreter* tracer = c10::impl::GPUTrace::get_trace();
  if (tracer == nullptr) [[likely]] {
    return;
  }
  const std::uintptr_t address = raw(from_pointer<Address>(pointer));
  change == Change::allocated ? (*tracer)->trace_gpu_memory_allocation(c10::kCUDA, address)
                              : (*tracer)->trace_gpu_memory_deallocation(c10::kCUDA, address);
}

void tell_profiler(const Receipt& receipt, Change change, c10::DeviceIndex device) {
  c10::reportMemoryUsageToProfiler(
      to_pointer(receipt.block.start),
      static_cast<std::int64_t>(receipt.block.size) * static_cast<std::int64_t>(change),
      receipt.live, receipt.held, {c10::kCUDA, device});
}

}  // namespace

Allocator::Allocator()
    : CUDAPluggableAllocator(nullptr, nullptr), devices_([this] { return release_inherited(); }) {}

Allocator& Allocator::get() {
  static auto* const instance = new Allocator;
  return *instance;
}

void Allocator::configure(const Configurator::Change& change) {
  const bool was_paging = devices_.settings().virtual_memory;
  devices_.configure(change);
  const bool is_paging = devices_.settings().virtual_memory;
  // Pages that exist stay in use when virtual memory is turned off.
  const bool has_pages = std::ranges::any_of(devices_.pools(), &Pool::has_ever_mapped);
  if (is_paging != was_paging && (is_paging || !has_pages)) libraries_.tell(is_paging);
}

void Allocator::init(int /*device_count*/) { devices_.open(); }

inline void* Allocator::allocate_on(Device device, cudaStream_t stream, size_t size) {
  if (size == 0) return nullptr;
  void* pointer = nullptr;
  if (Predecessor* before = predecessor()) [[unlikely]] {
    before->catch_up();
    if (void* routed = before->allocate_if_routed(device, stream, size)) return routed;
  }
  if (uncached_.is_on()) [[unlikely]] {
    pointer = uncached_.allocate(size);
  } else {
    const std::unique_ptr<Origin> origin = recorder_.origin(Recorder::Detail::STATE);
    ThreadState& thread = this_thread;
    thread.last_device = static_cast<unsigned char>(device);
    Pool& pool = devices_.pool(device);
    Request request{size,
                    {from_pointer<Stream>(stream), origin.get()},
                    thread.backing,
                    thread.region,
                    libraries_.plain_for()};
    if (thread.region != nullptr || pool.routes_into_region()) [[unlikely]] {
      request.process_wide = is_process_wide(size);
    }
    try {
      const Receipt receipt = pool.allocate(request);
      pointer = to_pointer(receipt.block.start);
      tell_profiler(receipt, Change::allocated, device);
    } catch (const OutOfMemory& error) {
      raise(error);
    }
  }
  tell_sanitizer(pointer, Change::allocated);
  return pointer;
}

c10::DataPtr Allocator::allocate(size_t size) {
  const Device device = devices_.current();
  return own(allocate_on(device, current_handle(device), size), device);
}

void* Allocator::raw_alloc(size_t size) {
  const Device device = devices_.current();
  return allocate_on(device, current_handle(device), size);
}

void* Allocator::raw_alloc_with_stream(size_t size, cudaStream_t stream) {
  return allocate_on(devices_.current(), stream, size);
}

c10::DataPtr Allocator::own(void* pointer, Device device) {
  return {pointer, pointer, delete_pointer, {c10::kCUDA, device}};
}

c10::DeleterFnPtr Allocator::raw_deleter() const { return delete_pointer; }

void Allocator::raw_delete(void* pointer) {
  if (pointer == nullptr || in_forked_child()) return;
  const std::unique_ptr<Origin> origin = recorder_.origin(Recorder::Detail::ALL);
  const auto pools = devices_.pools();
  std::size_t device = pools.size() > 1 ? this_thread.last_device : 0;
  for (std::size_t tried = 0; tried < pools.size(); ++tried, ++device) {
    if (device >= pools.size()) device = 0;
    if (const auto receipt = pools[device]->free(from_pointer<Address>(pointer), origin.get())) {
      tell_sanitizer(pointer, Change::freed);
      tell_profiler(*receipt, Change::freed, static_cast<Device>(device));
      return;
    }
  }
  if (uncached_.free(pointer)) {
    tell_sanitizer(pointer, Change::freed);
    return;
  }
  TORCH_CHECK(predecessor() != nullptr, "invalid device pointer: ", pointer,
              " was freed already, or does not come from torch_pool");
  stock_->raw_delete(pointer);
}

void Allocator::recordStream(const c10::DataPtr& pointer, c10::cuda::CUDAStream stream) {
  if (pointer.get() == nullptr || !pointer.device().is_cuda()) return;
  const auto address = from_pointer<Address>(pointer.get_context());
  Driver& user = devices_.pool(stream.device_index()).driver();
  // Someone else's pointer may still be a view of the pool's memory, as from `DevicePtr`.
  if (pointer.get_deleter() != delete_pointer) {
    if (predecessor() != nullptr) stock_->recordStream(pointer, stream);
    for (const auto& pool : devices_.pools()) {
      pool->record_stream_within(from_pointer<Address>(pointer.get()), user,
                                 from_pointer<Stream>(stream.stream()));
    }
    return;
  }
  const auto record_in = [&](Pool& pool) {
    return pool.record_stream(address, user, from_pointer<Stream>(stream.stream()));
  };
  if (record_in(devices_.pool(pointer.device().index()))) return;
  // Some callers relabel a pointer with another device.
  if (std::ranges::any_of(devices_.pools(), [&](Pool* pool) { return record_in(*pool); })) return;
  if (predecessor() != nullptr && !uncached_.has(pointer.get_context())) {
    predecessor()->record_stream(pointer, stream);
  }
}

void Allocator::emptyCache(c10::MempoolId_t id) {
  if (in_forked_child()) return;
  const std::unique_ptr<Origin> origin = recorder_.origin(Recorder::Detail::ALL);
  for (const auto& pool : devices_.pools()) {
    const Stream stream = stream_if_started(device_of(*pool));
    devices_.guard(device_of(*pool))->in_flight().collect_all();
    const auto trim = [&] { pool->trim({stream, origin.get()}, id); };
    // One pool is emptied by its `MemPool`'s destructor, where an exception would abort.
    id == kMainPool ? trim() : static_cast<void>(pool->driver().attempt(trim));
  }
  if (predecessor() != nullptr) predecessor()->empty_cache(id);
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
      stream_if_started(device));
}

void Allocator::cacheInfo(Device device, size_t* largest) {
  *largest = std::max(*largest, devices_.pool(device).largest_request(current_stream(device)));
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
  if (predecessor() != nullptr &&
      predecessor()->pools().routes_to_stock(device, current_handle(device))) {
    return own(stock_->allocateWithAddress(size, address).release_context(), device);
  }
  const std::unique_ptr<Origin> origin = recorder_.origin(Recorder::Detail::STATE);
  const Request request{
      size, {current_stream(device), origin.get()}, Backing::paged, this_thread.region};
  tell_profiler(devices_.pool(device).allocate_at(from_pointer<Address>(address), request),
                Change::allocated, device);
  tell_sanitizer(address, Change::allocated);
  return own(address, device);
}
#endif

}  // namespace torch_pool
