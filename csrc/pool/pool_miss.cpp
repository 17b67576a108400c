// The order in which a miss tries its remedies, from the cheapest to the most intrusive.

#include "pool/pool.h"

namespace torch_pool {
namespace {

/// Stale mappings pile up only while no fence can pass. This many times the device's capacity in
/// them counts as a limit, so that the driver's tables stay bounded.
constexpr Bytes kStalePerCapacity = 8;

}  // namespace

Receipt Pool::allocate_on_miss(Lock& lock, Area& area, Bytes size, const Request& request) {
  Miss miss{lock, area.space.shared_from_this(), &area, size, request.caller};
  Block& block = serve_miss(miss);
  const Receipt receipt = hand_out(block, request.size, request.caller.origin);
  if (&area_of(block).space == spill_) announce_spill(lock, block.address);
  return receipt;
}

/// Returns a live block.
Block& Pool::serve_miss(Miss& miss) {
  // A user's allocator may have more than the device does, such as managed memory.
  if (miss.size > traits_.capacity + spill_limit_ && !miss.space->source) {
    fail(miss.size, miss.caller);
  }
  collect_shared(miss.lock);
  if (wants_preparing_) {
    {
      const Unlocked unlocked(miss.lock);
      hooks_.prepare();
    }
    wants_preparing_ = false;
  }
  if (spill_limit_ > 0 && host_pages_ == Ability::unknown) probe_host_pages(miss.lock);
  miss.capturing = driver_->is_capturing(miss.caller.stream);
  for (Remedy remedy;; miss.at_limit = false) {
    if (Block* block = with_fallback(miss, &Pool::serve)) {
      const Space& space = area_of(*block).space;
      require_running(space);  // It may have been paused while the lock was dropped.
      block->heap->take(*block, space.whole_segments ? block->size : miss.size);
      return *block;
    }
    // The hooks and the policy have had their turn in this spike.
    if (Block* block = stats_.host_page_bytes.current > 0 ? serve_spilled(miss) : nullptr) {
      return *block;
    }
    if (!hooks_.recover) break;
    const Shortage shortage = shortage_of(miss.size);
    const Unlocked unlocked(miss.lock);
    if (!remedy) remedy = hooks_.recover();
    if (!remedy(shortage)) break;
  }
  if (Block* block = serve_spilled(miss)) return *block;
  fail(miss.size, miss.caller, miss.space->is_main() && miss.area->backing == Backing::paged);
}

void Pool::collect_shared(Lock& lock) const {
  if (shares_ == 0 || !hooks_.collect_shared) return;
  const Unlocked unlocked(lock);
  hooks_.collect_shared();
}

void Pool::warn(Lock& lock, const std::string& message) const {
  if (!hooks_.warn) return;
  const Unlocked unlocked(lock);
  hooks_.warn(message);
}

/// Turns to plain segments if virtual memory is missing, or fails before it has ever worked.
Block* Pool::with_fallback(Miss& miss, Block* (Pool::*serve_with)(Miss&)) {
  if (miss.area->backing == Backing::paged && !traits_.has_virtual_memory) {
    fall_back_to_plain(miss, "the device does not support it");
  }
  try {
    return (this->*serve_with)(miss);
  } catch (const DriverError& error) {
    const bool unsupported = error.cause() == DriverError::Cause::unsupported;
    if (miss.area->backing == Backing::plain || (paging_proven_ && !unsupported)) throw;
    fall_back_to_plain(miss, error.what());
    return (this->*serve_with)(miss);
  }
}

void Pool::fall_back_to_plain(Miss& miss, const std::string& reason) {
  miss.area = &miss.space->area(Backing::plain, miss.area->size_class);
  miss.will_wait_for = 0;
  paging_ = false;
  if (std::exchange(paging_broken_, true)) return;
  warn(miss.lock, "torch_pool cannot use virtual memory management on GPU " +
                      std::to_string(traits_.ordinal) + " (" + reason +
                      "). It falls back to plain cudaMalloc segments, which fragment more. Run"
                      " `torch-pool doctor` for advice.");
}

Block* Pool::serve(Miss& miss) {
  catch_up(miss, Need::optional);
  if (Block* block = miss.area->best_fit(miss.size, miss.caller.stream)) return block;
  if (stats_.held_bytes.all.current == stats_.held_bytes.all.peak) sample_stranded();
  if (settings_.max_pending) {
    const Bytes most = settings_.max_pending->of(traits_.capacity);
    while (stats_.pending_bytes.current > most) {
      if (!wait_for_oldest_pending(miss, Need::optional)) break;
    }
  }
  if (pages_.stale_bytes() > kStalePerCapacity * traits_.capacity &&
      drain(miss.lock, miss.caller.stream, Need::essential)) {
    for (Area* area : unpinned_areas(Backing::paged)) release_addresses(*area);
  }
  shrink_to_limit(miss.lock, miss.caller);
  if (Block* block = try_serve(miss)) return block;
  miss.at_limit = true;
  return serve_at_limit(miss);
}

Block* Pool::serve_at_limit(Miss& miss) {
  const Bytes not_live = backed_bytes() - stats_.live_bytes.all.current;
  const Bytes most = miss.space->source ? room_under_limit() : room();
  if (surplus(miss.size, not_live + pages_.retired_bytes()) > most) return nullptr;

  catch_up(miss, Need::essential);
  if (Block* block = serve_behind_waits(miss)) return block;
  if (Block* block = borrow(miss)) return block;

  // Released pages can come back in other sizes, and as other kinds of memory.
  if (drain(miss.lock, miss.caller.stream, Need::essential)) {
    ++stats_.activity.retries;
    if (Block* block = try_serve(miss)) return block;
  }
  release_idle(miss.lock, miss.caller, kMainPool, Need::essential);
  return try_serve(miss);
}

/// Makes the asking stream wait on the device, for as little as will do. The host goes on.
Block* Pool::serve_behind_waits(Miss& miss) {
  do {
    if (Block* block = try_serve(miss)) return block;
  } while (wait_for_oldest_pending(miss, Need::essential));
  if (miss.capturing || !miss.space->is_eager() || !gate_->allows(Need::essential)) return nullptr;
  timeline_.record(Need::essential);
  for (const Epoch epoch : timeline_.outstanding()) {
    miss.will_wait_for = epoch;
    if (Block* block = try_serve(miss)) return block;
  }
  miss.will_wait_for = 0;
  return nullptr;
}

/// Gives the asking stream the oldest pending block that could help. False if there is none.
bool Pool::wait_for_oldest_pending(const Miss& miss, Need need) {
  if (miss.capturing || !miss.space->is_eager() || !gate_->allows(need)) return false;
  const Stream stream = miss.caller.stream;
  bool fenced = false;
  Block* block = pending_.oldest([&](const Block& candidate) {
    const Area& area = area_of(candidate);
    if (!area.space.is_eager() || area.space.is_paused() || area.backing != miss.area->backing)
      return false;
    if (stream_of(candidate) == stream || timeline_.covers(candidate.epoch)) return true;
    if (!std::exchange(fenced, true)) timeline_.record(need);
    return timeline_.covers(candidate.epoch);
  });
  if (block == nullptr) return false;
  if (stream_of(*block) != stream) timeline_.order_after(stream, block->epoch);
  pending_.order_after(*block, *driver_, stream);
  ++stats_.activity.stream_waits;
  // Only a later fence covers the wait, whose events may be another device's.
  block->epoch = timeline_.now();
  block->heap->reassign(*block, stream);
  finish_pending(*block);
  return true;
}

Block* Pool::borrow(const Miss& miss) {
  if (!miss.space->is_main()) return nullptr;
  for (const auto& [id, space] : spaces_) {
    if (!space->lends_on_oom || space->is_paused()) continue;
    for (Area* area : space->areas()) {
      const bool suits = area->size_class == miss.area->size_class &&
                         (area->backing == Backing::plain || miss.area->backing == Backing::paged);
      if (Block* block = suits ? area->best_fit(miss.size, miss.caller.stream) : nullptr) {
        return block;
      }
    }
  }
  return nullptr;
}

/// Learns what the device has finished, as far as a capture allows.
void Pool::catch_up(const Miss& miss, Need need) {
  gate_->set(routes_.assess());
  pages_.release_retired();
  if (miss.capturing) return;
  collect_pending(need);
  if (miss.area->best_fit(miss.size, miss.caller.stream) != nullptr) return;

  // A fence is recorded only if it could free something: it would destroy a capture that another
  // library began without telling anyone.
  if (could_use_fence(miss)) timeline_.record(need);
  timeline_.poll(need);
}

/// Whether there is free memory that the asking stream may take only behind a fence.
bool Pool::could_use_fence(const Miss& miss) const {
  return std::ranges::any_of(unpinned_areas(miss.area->backing), [&](const Area* area) {
    return share_order(area->space, *miss.space) ? area->has_free_blocks_besides(miss.caller.stream)
                                                 : area->footprint.held > area->footprint.used;
  });
}

void Pool::collect_pending(Need need) {
  if (pending_.empty() || !gate_->allows(need)) return;
  pending_.collect([this](Block& block) { finish_pending(block); });
}

Reach Pool::reach_of(const Miss& miss) const {
  Reach reach{miss.caller.stream, timeline_.passed(), std::nullopt};
  // No fence says anything about the order of streams within a graph that replays later.
  if (miss.space->is_eager()) reach.foreign = std::max(reach.passed, miss.will_wait_for);
  return reach;
}

void Pool::fail(Bytes size, const Caller& caller, bool may_spill) {
  Shortage shortage = shortage_of(size);
  if (may_spill && can_spill()) shortage.spill_limit = spill_limit_;
  add_details(shortage);
  if (hooks_.failed) hooks_.failed(shortage);
  ++stats_.activity.failures;
  slack_ = {};  // The request counted towards a peak that never came.
  log(Action::out_of_memory, {Address{shortage.device_free}, size},
      main_->area(Backing::paged, size_class_of(size)), caller);
  throw OutOfMemory(shortage);
}

}  // namespace torch_pool
