#pragma once

#include <ATen/record_function.h>
#include <c10/core/StorageImpl.h>
#include <torch/csrc/profiler/orchestration/observer.h>

#include <functional>
#include <mutex>

#include "trace/step_log.h"

namespace torch_pool {

/// Fills a `StepLog` for one device, from the thread that starts it and from that thread's backward
/// passes. It works with any allocator, and leaves no cost behind.
///
/// Allocators report to whatever is in the profiler's place on their thread, so it takes that
/// place, as a profiler that is switched off. A `RecordFunction` callback tells it of operators.
class StepWatcher final : public torch::profiler::impl::ProfilerStateBase {
 public:
  /// Returns a number for where the program is. It runs between operators, under no lock of the
  /// watcher or of an allocator, and must not throw.
  using Locate = std::function<std::size_t()>;

  StepWatcher(c10::Device device, Bytes live, Locate locate);

  /// For a storage that is live at the start. Call before `start`.
  void add_earlier(c10::StorageImpl& storage);
  /// Throws `Error` if a profiler or another watcher is at work on this thread.
  static void start(const std::shared_ptr<StepWatcher>& watcher);
  /// Call on the thread that started it.
  [[nodiscard]] StepLog stop(bool has_failed);

  void reportMemoryUsage(void* pointer, std::int64_t change, std::size_t live, std::size_t held,
                         c10::Device device) override;
  void reportOutOfMemory(std::int64_t size, std::size_t live, std::size_t held,
                         c10::Device device) override;
  [[nodiscard]] bool memoryProfilingEnabled() const override { return true; }
  torch::profiler::impl::ActiveProfilerType profilerType() override {
    return torch::profiler::impl::ActiveProfilerType::NONE;
  }

 private:
  using Lock = std::scoped_lock<std::mutex>;
  struct Thread;

  [[nodiscard]] static StepWatcher* current();
  [[nodiscard]] Thread& thread() const;
  void enter(const at::RecordFunction& function);
  void leave(const at::RecordFunction& function);
  void describe(const Lock& lock, const c10::IValue& result, std::size_t call, const char* maker);
  /// The number of the thread's call, which is added if it has not allocated before.
  [[nodiscard]] std::size_t call_of(const Lock& lock, Thread& caller);
  /// Ends the thread's call, and looks where the program is if that is worth its time.
  void end_call(Thread& caller);
  void notice_earlier_frees(const Lock& lock);

  const c10::Device device_;
  const std::uint64_t serial_;
  Locate locate_;
  at::CallbackHandle callback_ = 0;
  std::mutex mutex_;  ///< For the members below.
  StepLog log_;
  /// The CPU's allocator does not report the free of a block from before the start.
  std::vector<std::pair<Address, c10::weak_intrusive_ptr<c10::StorageImpl>>> earlier_;
  bool is_stopped_ = false;
};

}  // namespace torch_pool
