#include "driver/cuda_driver.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <cstring>
#include <map>
#include <mutex>
#include <set>
#include <vector>

#include "base/on_exit.h"
#include "driver/cuda_api.h"
#include "driver/cuda_fingerprints.h"
#include "driver/cuda_nvml.h"
#include "driver/cuda_pinned.h"
#include "driver/cuda_red_zones.h"

// Calls the driver, and throws an error that names the call if it fails.
#define TP_CUDA(call, ...) api_.check(api_.call(__VA_ARGS__), #call)

namespace torch_pool {
namespace {

/// Of all devices. The driver does not charge its host pages to the process's control group.
std::atomic<Bytes> host_page_bytes{0};

class CudaDriver final : public Driver {
 public:
  CudaDriver(int ordinal, CudaExtras library)
      : device_(device_numbered(ordinal)), library_(std::move(library)) {
    TP_CUDA(cuDeviceTotalMem, &traits_.capacity, device_);
    traits_.ordinal = ordinal;
    traits_.can_export_pages =
        supports(CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED);
    const CUmemAllocationProp basic = page_properties(Extras::none);
    traits_.has_virtual_memory = supports(CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED);
    Bytes granularity = 0;
    if (api_.cuMemGetAllocationGranularity(&granularity, &basic,
                                           CU_MEM_ALLOC_GRANULARITY_MINIMUM) == CUDA_SUCCESS) {
      traits_.granularity = std::max(traits_.granularity, granularity);
    }
    has_rdma_ = supports(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED);
    if (!supports(CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_FABRIC_SUPPORTED)) extras_ = Extras::rdma;
  }

  CudaDriver(const CudaDriver&) = delete;
  CudaDriver& operator=(const CudaDriver&) = delete;
  ~CudaDriver() override {
    for (CUevent event : spare_events_) api_.cuEventDestroy(event);
  }

  [[nodiscard]] const DeviceTraits& traits() const override { return traits_; }
  [[nodiscard]] std::string uuid() override { return uuid_; }

  Bytes free_memory() override {
    const Scope scope(*this);
    Bytes free = 0;
    Bytes total = 0;
    TP_CUDA(cuMemGetInfo, &free, &total);
    return free;
  }

  std::optional<Bytes> free_memory_from_outside() override { return nvml_free_memory(bus_id()); }
  std::optional<Bytes> process_memory() override { return nvml_process_memory(bus_id()); }

  HostMemory host_memory() override { return read_host_memory("", host_page_bytes); }

  std::uintptr_t context_handle() override { return reinterpret_cast<std::uintptr_t>(context()); }
  void push_context() override { TP_CUDA(cuCtxPushCurrent, context()); }
  void pop_context() override {
    CUcontext popped = nullptr;
    TP_CUDA(cuCtxPopCurrent, &popped);
  }

  Schedule schedule() override { return static_cast<Schedule>(flags() & CU_CTX_SCHED_MASK); }

  void set_schedule(Schedule schedule) override {
    // The context reports the flag for mapped host memory, but this call refuses it.
    const unsigned others = flags() & ~unsigned{CU_CTX_SCHED_MASK | CU_CTX_MAP_HOST};
    TP_CUDA(cuDevicePrimaryCtxSetFlags, device_, others | static_cast<unsigned>(schedule));
  }

  std::optional<Address> reserve_addresses(Bytes size) override {
    const Scope scope(*this);
    CUdeviceptr start = 0;
    const CUresult result = api_.cuMemAddressReserve(&start, size, traits_.granularity, 0, 0);
    return unless_full(Address{start}, result, "cuMemAddressReserve");
  }

  void free_addresses(Range range) override {
    const Scope scope(*this);
    TP_CUDA(cuMemAddressFree, raw(range.start), range.size);
  }

  std::optional<PageHandle> create_page(Bytes size) override {
    bind_thread();
    const Scope scope(*this);
    const CUmemAllocationProp properties = page_properties(proven_extras());
    CUmemGenericAllocationHandle page = 0;
    const CUresult result = api_.cuMemCreate(&page, size, &properties, 0);
    return unless_full(PageHandle{page}, result, "cuMemCreate");
  }

  std::optional<PageHandle> create_host_page(Bytes size) override {
    const Scope scope(*this);
    CUmemAllocationProp properties = page_properties(Extras::exportable);
    properties.location.type = CU_MEM_LOCATION_TYPE_HOST_NUMA;
    // The nearest node is -1 on a machine that has none, and must then be given as 0.
    const int nearest = std::max(0, attribute(CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID));
    CUmemGenericAllocationHandle page = 0;
    const auto create_on = [&](int node) {
      properties.location.id = node;
      return api_.cuMemCreate(&page, size, &properties, 0);
    };
    const auto has_room = [&](int node) {
      return node != nearest && create_on(node) == CUDA_SUCCESS;
    };
    CUresult result = create_on(nearest);
    if (result != CUDA_SUCCESS && result != CUDA_ERROR_OUT_OF_MEMORY) {
      properties.requestedHandleTypes = CU_MEM_HANDLE_TYPE_NONE;  // Only sharing it will fail.
      result = create_on(nearest);
    }
    if (result != CUDA_ERROR_OUT_OF_MEMORY) {
      api_.check(result, "cuMemCreate");
    } else if (std::ranges::none_of(memory_nodes(), has_room)) {
      return std::nullopt;
    }
    host_page_bytes += size;
    const std::scoped_lock lock(mutex_);
    return host_pages_.emplace(PageHandle{page}, size).first->first;
  }

  void release_page(PageHandle page) override {
    const Scope scope(*this);
    std::unique_lock lock(mutex_);
    const auto on_host = host_pages_.extract(page);
    lock.unlock();
    if (on_host) host_page_bytes -= on_host.mapped();
    TP_CUDA(cuMemRelease, handle(page));
  }

  void map(Range range, PageHandle page) override {
    const Scope scope(*this);
    TP_CUDA(cuMemMap, raw(range.start), range.size, 0, handle(page), 0);
  }

  void grant_access(Range range, std::span<const int> devices) override {
    const Scope scope(*this);
    std::vector<CUmemAccessDesc> grants;
    for (const int device : devices) {
      CUmemAccessDesc& grant = grants.emplace_back();
      grant.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
      grant.location.id = device;
      grant.flags = CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
    }
    TP_CUDA(cuMemSetAccess, raw(range.start), range.size, grants.data(), grants.size());
  }

  void unmap(Range range) override {
    const Scope scope(*this);
    TP_CUDA(cuMemUnmap, raw(range.start), range.size);
  }

  Descriptor export_page(PageHandle page) override {
    const Scope scope(*this);
    int number = -1;
    TP_CUDA(cuMemExportToShareableHandle, &number, handle(page), kDescriptorType, 0);
    return Descriptor(number);
  }

  PageHandle import_page(const Descriptor& descriptor, Bytes /*size*/) override {
    const Scope scope(*this);
    CUmemGenericAllocationHandle page = 0;
    void* number = to_pointer(static_cast<std::uintptr_t>(descriptor.get()));
    TP_CUDA(cuMemImportFromShareableHandle, &page, number, kDescriptorType);
    return PageHandle{page};
  }

  std::optional<Address> allocate_segment(Bytes size) override {
    bind_thread();
    const Scope scope(*this);
    if (library_.allocate_segment) return library_.allocate_segment(size);
    CUdeviceptr start = 0;
    const CUresult result = api_.cuMemAlloc(&start, size);
    return unless_full(Address{start}, result, "cuMemAlloc");
  }

  void free_segment(Address segment) override {
    const Scope scope(*this);
    library_.free_segment ? library_.free_segment(segment) : TP_CUDA(cuMemFree, raw(segment));
  }

  std::string export_segment(Address segment) override {
    const Scope scope(*this);
    CUipcMemHandle token{};
    TP_CUDA(cuIpcGetMemHandle, &token, raw(segment));
    return {token.reserved, sizeof token.reserved};
  }

  Address import_segment(const std::string& token) override {
    const Scope scope(*this);
    CUipcMemHandle parsed{};
    if (token.size() != sizeof parsed.reserved) throw DriverError("not a CUDA IPC handle");
    std::ranges::copy(token, parsed.reserved);
    CUdeviceptr start = 0;
    TP_CUDA(cuIpcOpenMemHandle, &start, parsed, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
    return Address{start};
  }

  void close_segment(Address imported) override {
    const Scope scope(*this);
    TP_CUDA(cuIpcCloseMemHandle, raw(imported));
  }

  std::optional<Address> allocate_pinned(Bytes size, PinOptions options) override {
    const Scope scope(*this);
    return pinner_.allocate(size, options);
  }

  void free_pinned(Range range) override {
    const Scope scope(*this);
    pinner_.free(range);
  }

  bool is_pinned(Address address) override {
    const Scope scope(*this);
    unsigned type = 0;
    const CUresult result =
        api_.cuPointerGetAttribute(&type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, raw(address));
    if (result == CUDA_ERROR_INVALID_VALUE) return false;  // Memory that CUDA has never seen.
    api_.check(result, "cuPointerGetAttribute");
    return type == CU_MEMORYTYPE_HOST;
  }

  std::optional<Address> allocate_unified(Bytes size) override {
    const Scope scope(*this);
    CUdeviceptr start = 0;
    const CUresult result = api_.cuMemAllocManaged(&start, size, CU_MEM_ATTACH_GLOBAL);
    return unless_full(Address{start}, result, "cuMemAllocManaged");
  }

  EventHandle record_event(Stream stream) override {
    const auto event = from_pointer<EventHandle>(take_event());
    const Scope scope(*this, stream);
    const CUresult result = api_.cuEventRecord(handle(event), handle(stream));
    if (result != CUDA_SUCCESS) drop_event(event);
    if (result == CUDA_ERROR_INVALID_HANDLE) return record_in_other_context(stream);
    api_.check(result, "cuEventRecord");
    return event;
  }

  EventHandle record_timed_event(Stream stream) override {
    const Scope scope(*this);
    return record_single_use_event(stream, CU_EVENT_DEFAULT);
  }

  double seconds_between(EventHandle first, EventHandle second) override {
    const Scope scope(*this);
    float milliseconds = 0;
    TP_CUDA(cuEventElapsedTime, &milliseconds, handle(first), handle(second));
    return milliseconds / 1e3;
  }

  void drop_event(EventHandle event) noexcept override {
    const std::scoped_lock lock(mutex_);
    single_use_events_.erase(event) > 0 ? static_cast<void>(api_.cuEventDestroy(handle(event)))
                                        : spare_events_.push_back(handle(event));
  }

  bool has_passed(EventHandle event) override {
    const Scope scope(*this);
    return is_ready(api_.cuEventQuery(handle(event)), "cuEventQuery");
  }

  void stream_wait(Stream stream, EventHandle event) override {
    const Scope scope(*this, stream);
    TP_CUDA(cuStreamWaitEvent, handle(stream), handle(event), 0);
  }

  void host_wait(EventHandle event) override {
    const Scope scope(*this);
    TP_CUDA(cuEventSynchronize, handle(event));
  }

  void synchronize() override {
    if (const Stream callers = null_stream(); callers != Stream{}) synchronize_context_of(callers);
    synchronize_context_of(Stream{});
  }

  Stream null_stream() override {
    return other_context() != nullptr ? from_pointer<Stream>(CU_STREAM_LEGACY) : Stream{};
  }

  std::vector<Stream> lasting_streams() override {
    learn_of_extra_streams();
    const std::scoped_lock lock(mutex_);
    return {lasting_.begin(), lasting_.end()};
  }

  bool is_lasting(Stream stream) override {
    if (stream == Stream{}) return true;
    learn_of_extra_streams();
    const std::scoped_lock lock(mutex_);
    return lasting_.contains(stream);
  }

  Stream create_stream(StreamOptions options) override {
    const Scope scope(*this);
    CUstream stream = nullptr;
    TP_CUDA(cuStreamCreateWithPriority, &stream,
            options.non_blocking ? CU_STREAM_NON_BLOCKING : CU_STREAM_DEFAULT, options.priority);
    const std::scoped_lock lock(mutex_);
    return *lasting_.insert(from_pointer<Stream>(stream)).first;
  }

  StreamOptions options_of(Stream stream) override {
    const Scope scope(*this, stream);
    int priority = 0;
    unsigned flags = 0;
    TP_CUDA(cuStreamGetPriority, handle(stream), &priority);
    TP_CUDA(cuStreamGetFlags, handle(stream), &flags);
    return {priority, (flags & CU_STREAM_NON_BLOCKING) != 0};
  }

  void destroy_stream(Stream stream) override {
    const Scope scope(*this);
    TP_CUDA(cuStreamDestroy, handle(stream));
    const std::scoped_lock lock(mutex_);
    lasting_.erase(stream);
  }

  bool is_idle(Stream stream) override {
    const Scope scope(*this, stream);
    return is_ready(api_.cuStreamQuery(handle(stream)), "cuStreamQuery");
  }

  bool is_capturing(Stream stream) override {
    CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
    // A stream with a handle of its own names its context, so a free need not pay for a `Scope`.
    if (stream > from_pointer<Stream>(CU_STREAM_PER_THREAD) &&
        api_.cuStreamIsCapturing(handle(stream), &status) == CUDA_SUCCESS) {
      return status != CU_STREAM_CAPTURE_STATUS_NONE;
    }
    const Scope scope(*this, stream);
    const CUresult result = api_.cuStreamIsCapturing(handle(stream), &status);
    // The default stream's answer while a blocking stream captures.
    if (result == CUDA_ERROR_STREAM_CAPTURE_IMPLICIT) return true;
    api_.check(result, "cuStreamIsCapturing");
    return status != CU_STREAM_CAPTURE_STATUS_NONE;
  }

  void fill(Stream stream, Range range, std::uint8_t value) override {
    const Scope scope(*this, stream);
    TP_CUDA(cuMemsetD8Async, raw(range.start), value, range.size, handle(stream));
  }

  void copy(Stream stream, Address to, Range from) override {
    const Scope scope(*this, stream);
    TP_CUDA(cuMemcpyAsync, raw(to), raw(from.start), from.size, handle(stream));
  }

  std::vector<Fingerprint> fingerprints(Stream stream, std::span<const Range> ranges) override {
    const Scope scope(*this, stream);
    return fingerprints_.take(handle(stream), ranges);
  }

  void paint(Stream stream, const RedZones& zones) override {
    const Scope scope(*this);
    red_zones_.paint(handle(stream), zones);
  }

  void check_zones(Stream stream, std::span<const RedZones> all) override {
    const Scope scope(*this);
    red_zones_.check(handle(stream), all);
  }

  std::optional<Damage> take_damage() override { return red_zones_.take_damage(); }

 private:
  /// Abilities that a page gets at creation or never. Each includes those before it.
  enum class Extras : std::uint8_t { none, exportable, rdma, fabric };

  static constexpr auto kDescriptorType = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

  /// Makes the context current, and allows calls that a global-mode capture would forbid. For a
  /// stream whose handle depends on the context, it keeps the caller's. See Note [Other contexts].
  class Scope {
   public:
    explicit Scope(CudaDriver& driver, Stream stream = {}) : api_(driver.api_) {
      const bool depends =
          handle(stream) == CU_STREAM_LEGACY || handle(stream) == CU_STREAM_PER_THREAD;
      CUcontext other = depends ? driver.other_context() : nullptr;
      CUcontext wanted = other != nullptr ? other : driver.context();
      CUcontext current = nullptr;
      TP_CUDA(cuCtxGetCurrent, &current);
      if (current != wanted) TP_CUDA(cuCtxPushCurrent, wanted);
      pushed_ = current != wanted;
      api_.cuThreadExchangeStreamCaptureMode(&mode_);
    }
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope() {
      api_.cuThreadExchangeStreamCaptureMode(&mode_);
      CUcontext popped = nullptr;
      if (pushed_) api_.cuCtxPopCurrent(&popped);
    }

   private:
    const CudaApi& api_;
    CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
    bool pushed_ = false;
  };

  static CUstream handle(Stream stream) { return to_pointer<CUstream>(stream); }
  static CUevent handle(EventHandle event) { return to_pointer<CUevent>(event); }
  static CUmemGenericAllocationHandle handle(PageHandle page) {
    return static_cast<CUmemGenericAllocationHandle>(page);
  }
  static Extras fewer(Extras extras) { return static_cast<Extras>(static_cast<int>(extras) - 1); }

  /// Retained for good: PyTorch and its tensors may need the context until the process ends.
  CUcontext context() {
    if (CUcontext known = context_.load(std::memory_order_acquire)) return known;
    CUcontext retained = nullptr;
    TP_CUDA(cuDevicePrimaryCtxRetain, &retained, device_);
    context_.store(retained, std::memory_order_release);
    return retained;
  }

  /// The calling thread's context, if that is on this device and is not the primary one.
  CUcontext other_context() {
    CUcontext current = nullptr;
    api_.cuCtxGetCurrent(&current);
    if (current == context_.load(std::memory_order_relaxed) || current == nullptr) [[likely]] {
      return nullptr;
    }
    CUdevice device = 0;
    const bool is_here = api_.cuCtxGetDevice(&device) == CUDA_SUCCESS && device == device_;
    return is_here && current != context() ? current : nullptr;
  }

  /// `cudaMalloc` leaves a context current on a thread that had none, and libraries rely on it.
  void bind_thread() {
    CUcontext current = nullptr;
    TP_CUDA(cuCtxGetCurrent, &current);
    if (current == nullptr) TP_CUDA(cuCtxSetCurrent, context());
  }

  [[nodiscard]] CUdevice device_numbered(int ordinal) const {
    CUdevice device = 0;
    TP_CUDA(cuDeviceGet, &device, ordinal);
    return device;
  }

  [[nodiscard]] std::string bus_id() const {
    std::array<char, 32> bus{};
    TP_CUDA(cuDeviceGetPCIBusId, bus.data(), bus.size() - 1, device_);
    return bus.data();
  }

  /// As `nvidia-smi -L` spells it, less the `GPU-` or `MIG-` before it.
  [[nodiscard]] std::string read_uuid() const {
    constexpr std::string_view kDigits = "0123456789abcdef";
    CUuuid id{};
    TP_CUDA(cuDeviceGetUuid_v2, &id, device_);
    std::string text;
    for (const char each : id.bytes) {
      const auto byte = static_cast<unsigned char>(each);
      text += {kDigits[byte / 16], kDigits[byte % 16]};
    }
    for (const std::size_t at : {20, 16, 12, 8}) text.insert(at, "-");
    return text;
  }

  [[nodiscard]] unsigned flags() {
    const Scope scope(*this);
    unsigned flags = 0;
    TP_CUDA(cuCtxGetFlags, &flags);
    return flags;
  }

  /// Zero if the driver is too old to know the attribute.
  [[nodiscard]] int attribute(CUdevice_attribute name) const {
    int value = 0;
    return api_.cuDeviceGetAttribute(&value, name, device_) == CUDA_SUCCESS ? value : 0;
  }
  [[nodiscard]] bool supports(CUdevice_attribute name) const { return attribute(name) != 0; }

  [[nodiscard]] bool is_ready(CUresult result, const char* call) const {
    if (result != CUDA_ERROR_NOT_READY) api_.check(result, call);
    return result == CUDA_SUCCESS;
  }

  template <typename Value>
  [[nodiscard]] std::optional<Value> unless_full(Value value, CUresult result,
                                                 const char* call) const {
    if (result == CUDA_ERROR_OUT_OF_MEMORY) return std::nullopt;
    api_.check(result, call);
    return value;
  }

  [[nodiscard]] CUmemAllocationProp page_properties(Extras extras) const {
    CUmemAllocationProp properties{};
    properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
    properties.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
    properties.location.id = traits_.ordinal;
    if (extras >= Extras::exportable && traits_.can_export_pages) {
      properties.requestedHandleTypes = kDescriptorType;
    }
    if (extras >= Extras::fabric) {
      properties.requestedHandleTypes = static_cast<CUmemAllocationHandleType>(
          properties.requestedHandleTypes | CU_MEM_HANDLE_TYPE_FABRIC);
    }
    properties.allocFlags.gpuDirectRDMACapable = extras >= Extras::rdma && has_rdma_ ? 1 : 0;
    return properties;
  }

  void learn_of_extra_streams() {
    if (knows_extra_streams_ || !library_.lasting_streams) return;
    const Scope scope(*this);
    const std::vector<Stream> streams = library_.lasting_streams();
    const std::scoped_lock lock(mutex_);
    lasting_.insert(streams.begin(), streams.end());
    knows_extra_streams_ = !streams.empty();
  }

  CUevent take_event() {
    CUevent event = nullptr;
    if (const std::scoped_lock lock(mutex_); !spare_events_.empty()) {
      event = spare_events_.back();
      spare_events_.pop_back();
    }
    if (event != nullptr) return event;
    const Scope scope(*this);
    TP_CUDA(cuEventCreate, &event, CU_EVENT_DISABLE_TIMING);
    return event;
  }

  /// A context that is neither the primary one nor a green one takes only events of its own.
  EventHandle record_in_other_context(Stream stream) {
    CUcontext other = nullptr;
    TP_CUDA(cuStreamGetCtx, handle(stream), &other);
    TP_CUDA(cuCtxPushCurrent, other);
    const OnExit pop([&] { api_.cuCtxPopCurrent(&other); });
    return record_single_use_event(stream, CU_EVENT_DISABLE_TIMING);
  }

  /// It belongs to the current context, and is destroyed when it is dropped.
  EventHandle record_single_use_event(Stream stream, unsigned flags) {
    CUevent event = nullptr;
    TP_CUDA(cuEventCreate, &event, flags);
    const CUresult result = api_.cuEventRecord(event, handle(stream));
    if (result != CUDA_SUCCESS) api_.cuEventDestroy(event);
    api_.check(result, "cuEventRecord");
    const std::scoped_lock lock(mutex_);
    return *single_use_events_.insert(from_pointer<EventHandle>(event)).first;
  }

  // `cuCtxSynchronize` would destroy any capture under way. Freeing memory waits for the same work,
  // and leaves captures alone.
  void synchronize_context_of(Stream stream) {
    const Scope scope(*this, stream);
    CUdeviceptr on_device = 0;
    if (api_.cuMemAlloc(&on_device, 1) == CUDA_SUCCESS) {
      TP_CUDA(cuMemFree, on_device);
      return;
    }
    void* on_host = nullptr;
    TP_CUDA(cuMemHostAlloc, &on_host, 1, 0);
    TP_CUDA(cuMemFreeHost, on_host);
  }

  /// Extras that are advertised can fail in use, and not only when the page is created: RDMA under
  /// WSL2, and fabric handles on a machine that is not set up for them. So a first page is taken
  /// through every step, with fewer extras each time.
  Extras proven_extras() {
    while (!extras_proven_) {
      Extras extras = extras_;
      const CUresult result = try_page(page_properties(extras));
      if (result == CUDA_ERROR_OUT_OF_MEMORY) break;
      if (result == CUDA_SUCCESS || extras == Extras::none) {
        extras_proven_ = true;
      } else {
        extras_.compare_exchange_strong(extras, fewer(extras));
      }
    }
    return extras_;
  }

  [[nodiscard]] CUresult try_page(const CUmemAllocationProp& properties) const {
    const Bytes size = traits_.granularity;
    const CUmemAccessDesc grant{properties.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    CUmemGenericAllocationHandle page = 0;
    CUdeviceptr start = 0;
    CUresult result = api_.cuMemCreate(&page, size, &properties, 0);
    if (result != CUDA_SUCCESS) return result;
    const OnExit release([&] { api_.cuMemRelease(page); });
    result = api_.cuMemAddressReserve(&start, size, size, 0, 0);
    if (result != CUDA_SUCCESS) return result;
    const OnExit free_addresses([&] { api_.cuMemAddressFree(start, size); });
    result = api_.cuMemMap(start, size, 0, page, 0);
    if (result != CUDA_SUCCESS) return result;
    const OnExit unmap([&] { api_.cuMemUnmap(start, size); });
    return api_.cuMemSetAccess(start, size, &grant, 1);
  }

  const CudaApi& api_ = CudaApi::get();
  CUdevice device_;
  std::string uuid_ = read_uuid();
  CudaExtras library_;
  CudaPinner pinner_{supports(CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM)};
  CudaFingerprints fingerprints_;
  CudaRedZones red_zones_;
  DeviceTraits traits_;
  std::atomic<CUcontext> context_{nullptr};
  std::atomic<Extras> extras_{Extras::fabric};
  std::atomic<bool> extras_proven_{false};
  bool has_rdma_ = false;
  std::atomic<bool> knows_extra_streams_{false};
  std::mutex mutex_;  ///< For the members below.
  std::set<Stream> lasting_{Stream{}};
  std::vector<CUevent> spare_events_;
  std::set<EventHandle> single_use_events_;  ///< Timed, or of another context.
  std::map<PageHandle, Bytes> host_pages_;
};

}  // namespace

std::shared_ptr<Driver> open_cuda_device(int ordinal, CudaExtras library) {
  return std::make_shared<CudaDriver>(ordinal, std::move(library));
}

int cuda_driver_version() { return CudaApi::get().version; }

}  // namespace torch_pool
