// Turns PyTorch's calls for pinned host memory into the pinned pool's.

#include "torch/pinned.h"

#include <ATen/core/CachingHostAllocator.h>

#include <atomic>
#include <cstring>

#include "pinned/pinned_pool.h"
#include "torch/allocator.h"

namespace torch_pool {
namespace {

std::atomic<bool> pool_is_chosen{true};

/// PyTorch's allocator uses one deleter, which shows only in what it returns.
std::atomic<c10::DeleterFnPtr> stock_deleter{nullptr};

/// Left alone, PyTorch's would record a CUDA event in a forked child, and abort.
void delete_stock_pinned(void* context) {
  if (!in_forked_child()) stock_deleter.load(std::memory_order_relaxed)(context);
}

void delete_pooled_pinned(void* pointer);

Use use_of(c10::cuda::CUDAStream stream) { return Allocator::get().devices().use_of(stream); }

/// Pinned memory serves every device, so it should create no context on another rank's.
std::shared_ptr<Driver> driver_for_pinning() {
  const auto device = c10::cuda::getDeviceIndexWithPrimaryContext();
  return Allocator::get()
      .devices()
      .pool(device.value_or(c10::cuda::current_device()))
      .shared_driver();
}

void add_to(c10::CachingAllocator::Stat& sum, const Tally& tally) {
  const c10::CachingAllocator::Stat own = to_torch(tally);
  sum = {sum.current + own.current, sum.peak + own.peak, sum.allocated + own.allocated,
         sum.freed + own.freed};
}

void add_to(c10::CachingAllocator::DurationStat& sum, const Durations& own) {
  sum.min = sum.count == 0 ? own.shortest : sum.min;
  sum.max = std::max(sum.max, own.longest);
  sum.total += own.total;
  sum.count += own.count;
}

/// PyTorch's allocator stays behind it, so the `pinned` setting can change with tensors alive.
class PinnedAllocator final : public at::HostAllocator {
 public:
  static PinnedAllocator& get() {
    static auto* const instance = new PinnedAllocator(*at::getHostAllocator(at::kCUDA));
    return *instance;
  }

  at::DataPtr allocate(size_t size) override {
    if (!pool_is_chosen.load(std::memory_order_relaxed)) return allocate_from_stock(size);
    if (size == 0) return {nullptr, nullptr, delete_pooled_pinned, at::kCPU};
    TORCH_CHECK(!in_forked_child(), "CUDA error: a forked child cannot pin memory. Pin in the",
                " parent, as the DataLoader does, or use the 'spawn' start method.");
    try {
      void* pointer =
          to_pointer(pool_.allocate(size, recorder_.origin(Recorder::Detail::STATE).get()));
      return {pointer, pointer, delete_pooled_pinned, at::kCPU};
    } catch (const Exhausted& error) {
      C10_THROW_ERROR(OutOfMemoryError, error.what());
    }
  }

  void free(void* pointer) {
    if (pointer == nullptr || in_forked_child()) return;
    TORCH_CHECK(
        pool_.free(from_pointer<Address>(pointer), recorder_.origin(Recorder::Detail::ALL).get()),
        "invalid pinned pointer: ", pointer, " was freed already");
  }

  [[nodiscard]] c10::DeleterFnPtr raw_deleter() const override {
    return pool_is_chosen ? delete_pooled_pinned : nullptr;
  }

  void copy_data(void* to, const void* from, std::size_t size) const override {
    std::memcpy(to, from, size);
  }

  bool record_event(void* pointer, void* context, c10::Stream stream) override {
    return pool_.record_use(from_pointer<Address>(pointer),
                            use_of(c10::cuda::CUDAStream(stream))) ||
           stock_.record_event(pointer, context, stream);
  }

  void empty_cache() override {
    if (in_forked_child()) return;
    pool_.trim();
    stock_.empty_cache();
  }

  at::HostStats get_stats() override {
    at::HostStats sum = stock_.get_stats();
    const PinnedStats own = in_forked_child() ? PinnedStats{} : pool_.stats();
    add_to(sum.active_requests, own.active_blocks);
    add_to(sum.active_bytes, own.active_bytes);
    add_to(sum.allocations, own.segments);
    add_to(sum.allocated_bytes, own.held_bytes);
    add_to(sum.host_alloc_time, own.pinning);
    add_to(sum.host_free_time, own.unpinning);
    sum.num_host_alloc += own.pinning.count;
    sum.num_host_free += own.unpinning.count;
    return sum;
  }

  void reset_accumulated_stats() override {
    pool_.reset_totals();
    stock_.reset_accumulated_stats();
  }

  void reset_peak_stats() override {
    pool_.reset_peaks();
    stock_.reset_peak_stats();
  }

  void begin_allocate_to_pool(c10::MempoolId_t id,
                              std::function<bool(c10::Stream)> filter) override {
    stock_.begin_allocate_to_pool(id, std::move(filter));
    pool_.begin_capture(id);
  }

  void end_allocate_to_pool(c10::MempoolId_t id) override {
    pool_.end_capture(id);
    stock_.end_allocate_to_pool(id);
  }

  void release_pool(c10::MempoolId_t id) override {
    if (in_forked_child()) return;
    pool_.release_graph(id);
    stock_.release_pool(id);
  }

#if TP_TORCH_AT_LEAST(14)
  void record_history(bool enabled, caching::CreateContextFn gather, size_t capacity,
                      caching::RecordContext when, bool clear) override {
    pool_.configure_history(recorder_.configure(enabled, gather, capacity, when, {}, clear), clear);
    stock_.record_history(enabled, gather, capacity, when, clear);
  }

  [[nodiscard]] bool is_history_enabled() const override { return recorder_.is_enabled(); }

  std::vector<at::HostSegmentInfo> get_segments() override {
    std::vector<at::HostSegmentInfo> segments = stock_.get_segments();
    for (const BlockView& block : pool_.blocks()) {
      segments.push_back({raw(block.range.start), block.range.size, block.state == BlockState::live,
                          block.state != BlockState::free, kMainPool,
                          std::static_pointer_cast<c10::GatheredContext>(block.stack)});
    }
    return segments;
  }

  std::vector<caching::TraceEntry> get_traces() override {
    std::vector<caching::TraceEntry> entries = stock_.get_traces();
    for (const Record& record : pool_.history()) entries.push_back(to_torch(record, -1));
    std::ranges::stable_sort(entries, {}, [](const auto& entry) { return entry.time_.t_; });
    return entries;
  }

  void record_external_register(void* pointer, size_t size) override {
    stock_.record_external_register(pointer, size);
  }
  void record_external_unregister(void* pointer) override {
    stock_.record_external_unregister(pointer);
  }
#endif

 private:
  explicit PinnedAllocator(at::HostAllocator& stock) : stock_(stock) {}

  at::DataPtr allocate_from_stock(size_t size) {
    at::DataPtr pointer = stock_.allocate(size);
    c10::DeleterFnPtr unknown = nullptr;
    stock_deleter.compare_exchange_strong(unknown, pointer.get_deleter());
    std::ignore = pointer.compare_exchange_deleter(stock_deleter, delete_stock_pinned);
    return pointer;
  }

  at::HostAllocator& stock_;
  Recorder recorder_;
  PinnedPool pool_{{driver_for_pinning, [] { return use_of(c10::cuda::getCurrentCUDAStream()); }}};
};

void delete_pooled_pinned(void* pointer) { PinnedAllocator::get().free(pointer); }

}  // namespace

void install_pinned_allocator() { at::setHostAllocator(at::kCUDA, &PinnedAllocator::get(), 1); }

void use_pinned_pool(bool chosen) { pool_is_chosen = chosen; }

}  // namespace torch_pool
