// Statistics, snapshots and the memory history.

#include "torch/allocator.h"
#include "torch/callers.h"

namespace torch_pool {

c10::CachingDeviceAllocator::DeviceStats Allocator::getDeviceStats(Device device) {
  return to_torch(devices_.pool(device).stats());
}

void Allocator::resetAccumulatedStats(Device device) {
  devices_.pool(device).observation().reset_totals();
}

void Allocator::resetPeakStats(Device device) { devices_.pool(device).observation().reset_peaks(); }

void* Allocator::getBaseAllocation(void* pointer, size_t* size) {
  for (const auto& pool : devices_.pools()) {
    if (const std::optional<Range> segment = pool->segment_around(from_pointer<Address>(pointer))) {
      if (size != nullptr) *size = segment->size;
      return to_pointer(segment->start);
    }
  }
  TORCH_CHECK(false, "invalid device pointer: ", pointer, " is not live in torch_pool");
}

std::vector<caching::StreamSegmentSize> Allocator::getExpandableSegmentSizes(Device device) {
  std::map<std::pair<Stream, SizeClass>, Bytes> totals;
  for (const SegmentView& segment : devices_.pool(device).snapshot(kMainPool, false).segments) {
    if (segment.backing != Backing::paged) continue;
    totals[{segment.stream, segment.size_class}] += segment.range.size;
  }
  std::vector<caching::StreamSegmentSize> sizes;
  sizes.reserve(totals.size());
  for (const auto& [key, total] : totals) {
    sizes.emplace_back(to_pointer<cudaStream_t>(key.first), key.second == SizeClass::small, total);
  }
  return sizes;
}

caching::SnapshotInfo Allocator::snapshot(c10::MempoolId_t id, bool include_traces) {
  // That backend registers the segments that it finds here, and would never learn that pages move.
  const bool hides_pages = id == kMainPool && is_called_by_nccl2();
  caching::SnapshotInfo info;
  for (const auto& pool : devices_.pools()) {
    const Snapshot own = pool->snapshot(id, include_traces);
    for (const SegmentView& segment : own.segments) {
      if (hides_pages && segment.backing == Backing::paged) continue;
      info.segments.push_back(to_torch(segment, device_of(*pool)));
    }
    if (!include_traces) continue;
    auto& trace = info.device_traces.emplace_back();
    trace.reserve(own.history.size());
    for (const Record& record : own.history) trace.push_back(to_torch(record, device_of(*pool)));
  }
  if (include_traces) info.external_annotations = recorder_.annotations();
  info.config_metadata = allocator_options();
  info.config_metadata.last_allocator_settings = libraries_.options_as_given();
  return info;
}

void Allocator::recordHistory(bool enabled, caching::CreateContextFn gather, size_t capacity,
                              caching::RecordContext when, bool clear,
                              const std::vector<std::string>& skipped) {
  if (enabled) devices_.open();
  const HistoryOptions options =
      recorder_.configure(enabled, gather, capacity, when, skipped, clear);
  for (const auto& pool : devices_.pools()) pool->observation().configure_history(options, clear);
}

void Allocator::attachAllocatorTraceTracker(caching::AllocatorTraceTracker tracker) {
  devices_.open();
  for (const auto& pool : devices_.pools()) {
    pool->observation().attach_tracker([tracker, device = device_of(*pool)](const Record& record) {
      tracker(to_torch(record, device));
    });
  }
}

void Allocator::recordAnnotation(const std::vector<std::pair<std::string, std::string>>& fields) {
  if (recorder_.is_enabled()) recorder_.annotate(c10::cuda::current_device(), fields);
}

void Allocator::pushCompileContext(std::string& context) {
  Recorder::labels().compile_contexts.push_back(context);
}

void Allocator::popCompileContext() {
  std::vector<std::string>& contexts = Recorder::labels().compile_contexts;
  if (!contexts.empty()) contexts.pop_back();
}

void Allocator::setUserMetadata(const std::string& metadata) {
  Recorder::labels().metadata = metadata;
}

#if TP_TORCH_AT_LEAST(12)
std::shared_ptr<c10::GatheredContext> Allocator::getContextForPointer(const void* pointer) {
  for (const auto& pool : devices_.pools()) {
    if (const std::shared_ptr<void> stack =
            pool->observation().stack_at(from_pointer<Address>(pointer))) {
      return std::static_pointer_cast<c10::GatheredContext>(stack);
    }
  }
  return nullptr;
}
#endif

#if TP_TORCH_AT_LEAST(14)
void Allocator::annotateMemory(const void* pointer, const std::string& metadata) {
  const std::unique_ptr<Origin> gathered = recorder_.origin(Recorder::Detail::ALLOC);
  Origin origin = gathered ? *gathered : Origin{};
  origin.metadata = metadata;
  for (const auto& pool : devices_.pools()) {
    if (pool->observation().annotate(from_pointer<Address>(pointer), origin)) return;
  }
  TORCH_CHECK(false, "invalid device pointer: ", pointer, " is not the start of a live allocation");
}
#endif

}  // namespace torch_pool
