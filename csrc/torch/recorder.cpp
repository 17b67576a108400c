#include "torch/recorder.h"

namespace torch_pool {

Recorder::Labels& Recorder::labels() {
  // A tensor can be freed while its thread's other thread-local objects are being destroyed.
  thread_local Labels* labels = nullptr;
  thread_local const struct Owner {
    ~Owner() { delete std::exchange(labels, nullptr); }
  } owner;
  if (labels == nullptr) labels = new Labels;
  return *labels;
}

HistoryOptions Recorder::configure(bool enabled, caching::CreateContextFn gather,
                                   std::size_t capacity, Detail detail,
                                   const std::vector<std::string>& skipped, bool clear) {
  TORCH_CHECK(detail == Detail::NEVER || gather != nullptr || !enabled,
              "recording stacks needs a function that gathers them");
  HistoryOptions options{enabled, std::max<std::size_t>(capacity, 1)};
  if (detail >= Detail::ALLOC) {
    options.stacks = detail == Detail::ALL ? StackDetail::all : StackDetail::allocations;
  }
  for (const std::string& name : skipped) {
    options.skipped.set(static_cast<std::size_t>(action_named(name)));
  }
  const std::scoped_lock lock(mutex_);
  capacity_ = options.capacity;
  if (clear || !enabled) annotations_.clear();
  gather_ = gather;
  detail_ = detail;
  enabled_ = enabled;
  return options;
}

std::unique_ptr<Origin> Recorder::gather_origin(Detail needed) const {
  auto origin = std::make_unique<Origin>();
  const caching::CreateContextFn gather = gather_;
  if (detail_ >= needed && gather != nullptr) origin->stack = gather();
  const Labels& own = labels();
  if (!own.compile_contexts.empty()) origin->compile_context = own.compile_contexts.back();
  origin->metadata = own.metadata;
  return origin;
}

void Recorder::annotate(c10::DeviceIndex device,
                        const std::vector<std::pair<std::string, std::string>>& fields) {
  Annotation annotation(device, 0);
  annotation.time_.t_ = microseconds_since_1970();
  for (const auto& [name, value] : fields) annotation.recordUserMetadata(name, value);
  const std::scoped_lock lock(mutex_);
  annotations_.push_back(std::move(annotation));
  while (annotations_.size() > capacity_) annotations_.pop_front();
}

std::vector<Recorder::Annotation> Recorder::annotations() {
  const std::scoped_lock lock(mutex_);
  return {annotations_.begin(), annotations_.end()};
}

}  // namespace torch_pool
