#include "torch/convert.h"

#include "gate/release.h"

namespace torch_pool {
namespace {

using Entry = caching::TraceEntry;

/// In the order of `Action`.
constexpr std::array kActions{
    Entry::ALLOC,         Entry::FREE_REQUESTED, Entry::FREE_COMPLETED,
    Entry::SEGMENT_ALLOC, Entry::SEGMENT_FREE,   Entry::SEGMENT_MAP,
    Entry::SEGMENT_UNMAP, Entry::SNAPSHOT,       Entry::OOM,
#if TP_TORCH_AT_LEAST(14)
    Entry::ANNOTATE,
#endif
};

std::int64_t to_signed(std::uint64_t value) { return static_cast<std::int64_t>(value); }

c10::CachingAllocator::StatArray to_torch(const ClassTally& tally) {
  return {to_torch(tally.all), to_torch(tally.of(SizeClass::small)),
          to_torch(tally.of(SizeClass::large))};
}

std::shared_ptr<c10::GatheredContext> to_context(const std::shared_ptr<void>& stack) {
  return std::static_pointer_cast<c10::GatheredContext>(stack);
}

}  // namespace

c10::CachingAllocator::Stat to_torch(const Tally& tally) {
  return {to_signed(tally.current), to_signed(tally.peak), to_signed(tally.added()),
          to_signed(tally.removed())};
}

c10::CachingDeviceAllocator::DeviceStats to_torch(const Stats& stats) {
  c10::CachingDeviceAllocator::DeviceStats result;
  result.allocation = to_torch(stats.live_blocks);
  result.allocated_bytes = to_torch(stats.live_bytes);
  result.active = to_torch(stats.active_blocks);
  result.active_bytes = to_torch(stats.active_bytes);
  result.requested_bytes = to_torch(stats.requested_bytes);
  result.reserved_bytes = to_torch(stats.held_bytes);
  // As with expandable segments, mapped pages count neither as segments nor as split blocks.
  result.segment = to_torch(stats.segments);
  result.inactive_split = to_torch(stats.split_blocks);
  result.inactive_split_bytes = to_torch(stats.split_bytes);
  const Activity& activity = stats.activity;
  result.num_alloc_retries = to_signed(activity.retries);
  result.num_ooms = to_signed(activity.failures);
  result.num_sync_all_streams = to_signed(activity.trims + activity.retries);
  result.num_device_alloc = to_signed(activity.pages_created + activity.segments_allocated);
  result.num_device_free = to_signed(activity.pages_released + activity.segments_freed);
  result.max_split_size = -1;
#if TP_TORCH_AT_LEAST(13)
  for (const auto& [id, tally] : stats.held_by_private_pool) {
    result.reserved_bytes_by_private_pools[id] = to_torch(tally);
  }
#endif
  return result;
}

caching::SegmentInfo to_torch(const SegmentView& segment, c10::DeviceIndex device) {
  caching::SegmentInfo info;
  info.device = device;
  info.address = raw(segment.range.start);
  info.total_size = segment.range.size;
  info.stream = to_pointer(segment.stream);
  info.is_large = segment.size_class == SizeClass::large;
  info.is_expandable = segment.backing == Backing::paged;
  info.owner_private_pool_id = segment.pool;
  info.registration_counter = segment.serial;
  for (const BlockView& view : segment.blocks) {
    caching::BlockInfo& block = info.blocks.emplace_back();
    block.size = view.range.size;
    block.requested_size = view.requested;
    block.allocated = view.state == BlockState::live;
    block.active = view.state != BlockState::free;
    block.context_when_allocated = to_context(view.stack);
    info.allocated_size += block.allocated ? block.size : 0;
    info.active_size += block.active ? block.size : 0;
    info.requested_size += block.requested_size;
  }
  return info;
}

caching::TraceEntry to_torch(const Record& record, c10::DeviceIndex device) {
  const Origin& origin = record.origin;
  Entry entry(kActions.at(static_cast<std::size_t>(record.action)), device, raw(record.range.start),
              record.range.size, to_pointer(record.stream), record.pool, 0,
              to_context(origin.stack),
              origin.compile_context.empty() ? "N/A" : origin.compile_context, origin.metadata);
  entry.time_.t_ = record.microseconds;
  return entry;
}

caching::AllocatorConfigInfo allocator_options() {
  using Common = c10::CachingAllocator::AcceleratorAllocatorConfig;
  using Cuda = caching::CUDAAllocatorConfig;
  caching::AllocatorConfigInfo info{};
  info.garbage_collection_threshold = Common::garbage_collection_threshold();
  info.max_split_size = Common::max_split_size();
  info.pinned_num_register_threads = Cuda::pinned_num_register_threads();
  info.expandable_segments = Common::use_expandable_segments();
  info.release_lock_on_malloc = Cuda::release_lock_on_cudamalloc();
  info.pinned_use_host_register = Cuda::pinned_use_cuda_host_register();
  info.graph_capture_record_stream_reuse = Cuda::graph_capture_record_stream_reuse();
  info.roundup_power2_divisions = Common::roundup_power2_divisions();
#if TP_TORCH_AT_LEAST(13)
  info.max_round_threshold = Common::pinned_max_round_threshold();
  info.max_cached_size = Common::pinned_max_cached_size();
#endif
  return info;
}

Action action_named(const std::string& name) {
  const Entry::Action action = c10::CachingDeviceAllocator::parseTraceEntryAction(name);
  return static_cast<Action>(std::ranges::find(kActions, action) - kActions.begin());
}

}  // namespace torch_pool
