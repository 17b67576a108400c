#include "torch/fork_safe_pinned.h"

#include <ATen/core/CachingHostAllocator.h>

#include <atomic>

#include "base/process.h"
#include "torch/release.h"

namespace torch_pool {
namespace {

/// PyTorch's allocator uses one deleter, which shows only in what it returns.
std::atomic<c10::DeleterFnPtr> stock_deleter{nullptr};

void delete_unless_forked(void* context) {
  if (!in_forked_child()) stock_deleter.load(std::memory_order_relaxed)(context);
}

class ForkSafePinned final : public at::HostAllocator {
 public:
  explicit ForkSafePinned(at::HostAllocator& stock) : stock_(stock) {}

  at::DataPtr allocate(size_t size) override {
    at::DataPtr pointer = stock_.allocate(size);
    c10::DeleterFnPtr unknown = nullptr;
    stock_deleter.compare_exchange_strong(unknown, pointer.get_deleter());
    std::ignore = pointer.compare_exchange_deleter(stock_deleter, delete_unless_forked);
    return pointer;
  }

  void copy_data(void* to, const void* from, std::size_t size) const override {
    stock_.copy_data(to, from, size);
  }
  bool record_event(void* pointer, void* context, c10::Stream stream) override {
    return stock_.record_event(pointer, context, stream);
  }
  void empty_cache() override { stock_.empty_cache(); }
  at::HostStats get_stats() override { return stock_.get_stats(); }
  void reset_accumulated_stats() override { stock_.reset_accumulated_stats(); }
  void reset_peak_stats() override { stock_.reset_peak_stats(); }
  void begin_allocate_to_pool(c10::MempoolId_t id,
                              std::function<bool(c10::Stream)> filter) override {
    stock_.begin_allocate_to_pool(id, std::move(filter));
  }
  void end_allocate_to_pool(c10::MempoolId_t id) override { stock_.end_allocate_to_pool(id); }
  void release_pool(c10::MempoolId_t id) override {
    if (!in_forked_child()) stock_.release_pool(id);
  }

#if TP_TORCH_AT_LEAST(14)
  void record_history(bool enabled, c10::CachingDeviceAllocator::CreateContextFn gather,
                      size_t capacity, c10::CachingDeviceAllocator::RecordContext when,
                      bool clear) override {
    stock_.record_history(enabled, gather, capacity, when, clear);
  }
  [[nodiscard]] bool is_history_enabled() const override { return stock_.is_history_enabled(); }
  std::vector<at::HostSegmentInfo> get_segments() override { return stock_.get_segments(); }
  std::vector<c10::CachingDeviceAllocator::TraceEntry> get_traces() override {
    return stock_.get_traces();
  }
  void record_external_register(void* pointer, size_t size) override {
    stock_.record_external_register(pointer, size);
  }
  void record_external_unregister(void* pointer) override {
    stock_.record_external_unregister(pointer);
  }
#endif

 private:
  at::HostAllocator& stock_;
};

}  // namespace

void make_pinned_memory_fork_safe() {
  static auto* const wrapper = new ForkSafePinned(*at::getHostAllocator(at::kCUDA));
  at::setHostAllocator(at::kCUDA, wrapper, 1);
}

}  // namespace torch_pool
