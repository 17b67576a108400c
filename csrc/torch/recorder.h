#pragma once

#include <atomic>
#include <deque>
#include <mutex>
#include <optional>

#include "torch/convert.h"

namespace torch_pool {

/// PyTorch's side of the memory history: stacks, labels and annotations. Safe from any thread.
class Recorder {
 public:
  using Detail = caching::RecordContext;
  using Annotation = c10::CachingDeviceAllocator::AnnotationEntry;

  /// Strings that the calling thread attaches to its records.
  struct Labels {
    std::vector<std::string> compile_contexts;
    std::string metadata;
  };
  [[nodiscard]] static Labels& labels();

  [[nodiscard]] bool is_enabled() const { return enabled_.load(std::memory_order_relaxed); }

  /// Returns the matching options for the pools.
  HistoryOptions configure(bool enabled, caching::CreateContextFn gather, std::size_t capacity,
                           Detail detail, const std::vector<std::string>& skipped, bool clear);

  /// The caller's labels, and its stack if the user asked for at least `needed` detail. Null while
  /// disabled. It may take the GIL, so no pool may be locked.
  [[nodiscard]] std::unique_ptr<Origin> origin(Detail needed) const {
    return is_enabled() ? gather_origin(needed) : nullptr;
  }

  void annotate(c10::DeviceIndex device,
                const std::vector<std::pair<std::string, std::string>>& fields);
  [[nodiscard]] std::vector<Annotation> annotations();

 private:
  [[nodiscard]] std::unique_ptr<Origin> gather_origin(Detail needed) const;

  std::atomic<bool> enabled_{false};
  std::atomic<Detail> detail_{Detail::NEVER};
  std::atomic<caching::CreateContextFn> gather_{nullptr};
  std::mutex mutex_;
  std::size_t capacity_ = 1;
  std::deque<Annotation> annotations_;
};

}  // namespace torch_pool
