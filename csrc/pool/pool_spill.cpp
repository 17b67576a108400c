// Backing a request's shortfall with host pages, and bringing it back to the device.
//
// Spilled blocks live in a space of their own, where no hit looks. Its idle device pages move out
// like any others. Its idle host pages move only under another request that has to spill.

#include "pool/pool.h"

namespace torch_pool {
namespace {

/// Host pages are slow to make, so those that are idle wait this long for the spike to go on.
constexpr std::chrono::milliseconds kSpikeIsOver{250};

}  // namespace

/// Finds out whether host pages work, when spilling is first allowed and not when it is needed.
void Pool::probe_host_pages(Lock& lock) {
  std::string trouble = paging_ && traits_.has_virtual_memory ? "" : "virtual memory is off";
  std::optional<PageHandle> page;
  try {
    if (trouble.empty()) page = driver_->create_host_page(traits_.granularity);
  } catch (const DriverError& error) {
    trouble = error.what();
  }
  if (page) insist([&] { driver_->release_page(*page); });
  host_pages_ = trouble.empty() ? Ability::present : Ability::missing;
  if (trouble.empty()) return;
  warn(lock, "torch_pool cannot spill on GPU " + std::to_string(traits_.ordinal) +
                 ", which has no host-backed pages (" + trouble +
                 "). A request that does not fit will raise the usual error.");
}

/// Returns a live block, or null.
Block* Pool::serve_spilled(const Miss& failed) {
  if (!can_spill() || !failed.space->is_main() || failed.area->backing != Backing::paged) {
    return nullptr;
  }
  Area& area = spill_->area(Backing::paged, failed.area->size_class);
  const Miss miss{failed.lock,   spill_->shared_from_this(), &area, failed.size,
                  failed.caller, failed.capturing,           true};
  if (!pending_.empty() || could_use_fence(miss)) {
    drain(miss.lock, miss.caller.stream, Need::essential);
  }
  require_running(*main_);
  last_spill_ = std::chrono::steady_clock::now();
  if (area.size_class == SizeClass::small) {
    if (Block* block = area.best_fit(miss.size, miss.caller.stream)) {
      area.take(*block, miss.size);
      return block;
    }
  }
  join_across_streams(reach_of(miss));
  PlanLimits limits = limits_for(miss);
  const Bytes on_host = stats_.host_page_bytes.current + pages_.retired_bytes(Place::host);
  limits.host_room = std::min(surplus(spill_limit_, on_host), driver_->host_memory().spare());
  // A device need not be able to give all that it reports free.
  for (const Bytes room : {limits.room, surplus(limits.room, 64 * kMiB), Bytes{0}}) {
    limits.room = room;
    if (Block* block = add_block(miss, limits)) return block;
    if (room == 0) break;
  }
  return nullptr;
}

/// A live block on addresses that had no pages, so that the plan chooses every one.
Block* Pool::add_block(const Miss& miss, const PlanLimits& limits) {
  const std::optional<Run> run = clean_hole(*miss.area, miss.size + margin_for(limits));
  if (!run) return nullptr;
  const Range wanted{run->first->address, miss.size};
  const auto plan = plan_backing(*run, miss.size, limits, donors_for(miss), pages_);
  Block* backed = plan ? carry_out(*plan, *run, miss) : nullptr;
  return backed != nullptr ? &miss.area->take_part(*backed, wanted) : nullptr;
}

void Pool::announce_spill(Lock& lock, Address block) {
  sample_spilled();
  if (stats_.spilled_bytes.current == 0 || std::exchange(spill_announced_, true)) return;
  try {
    warn(lock, "torch_pool ran out of memory on GPU " + std::to_string(traits_.ordinal) +
                   ", and spilled " + format_size(stats_.spilled_bytes.current) +
                   " to host memory; it may spill up to " + format_size(spill_limit_) +
                   ". Kernels that use spilled tensors run much slower. torch_pool.stats() shows"
                   " how much is spilled, and torch_pool.unspill() brings it back.");
  } catch (...) {
    retire(*live_.extract(block), nullptr);
    throw;
  }
}

/// The host pages that lie wholly in free blocks.
Bytes Pool::idle_host_bytes() const {
  Bytes total = 0;
  for (const Area* area : spill_->areas()) {
    for (const Block* block : area->free_blocks(traits_.granularity)) {
      for (const auto& [home, place] : pages_.homes_in(block->range())) {
        total += place == Place::host ? home.size : 0;
      }
    }
  }
  return total;
}

void Pool::sample_spilled() {
  const Bytes held = stats_.host_page_bytes.current;
  stats_.spilled_bytes.set(held == 0 ? 0 : held - idle_host_bytes());
}

/// The slow path of a free while host pages are held.
void Pool::note_spilled_free(Stream stream) {
  attempt([&] {
    if (gate_->allows(Need::optional) && !driver_->is_capturing(stream)) {
      timeline_.record(Need::optional);
    }
  });
  if (hooks_.wants_tidying) hooks_.wants_tidying();
}

bool Pool::tidy_spill() {
  const Lock lock(mutex_);
  if (stats_.host_page_bytes.current == 0) return false;
  if (std::chrono::steady_clock::now() < last_spill_ + kSpikeIsOver ||
      !gate_->allows(Need::optional)) {
    return true;
  }
  return attempt([&] {
           timeline_.poll(Need::optional);
           collect_pending(Need::optional);
           release_host_pages({});
         }) &&
         !timeline_.outstanding().empty();
}

void Pool::release_host_pages(const Caller& caller) {
  if (stats_.host_page_bytes.current == 0) return;
  join_clean_neighbours(caller.stream, kSpillPool);
  release_pages(kSpillPool, kUnlimited, caller, Place::host);
}

Bytes Pool::unspill(const Caller& caller) {
  Lock lock(mutex_);
  if (stats_.host_page_bytes.current == 0) return 0;
  quiesce(lock, caller.stream, "unspill");
  if (spill_->is_paused()) throw PauseError("cannot unspill while the pool is paused");
  release_host_pages(caller);
  if (stats_.host_page_bytes.current > room()) release_idle_pages(caller, kMainPool);
  Bytes moved = 0;
  for (Area* area : spill_->areas()) {
    for (const Range& stretch : area->backed_stretches()) {
      for (const auto& [home, place] : pages_.homes_in(stretch)) {
        const Miss miss{lock, spill_->shared_from_this(), area, home.size, caller, false, true};
        if (place == Place::host && move_to_device(miss, home)) moved += home.size;
      }
    }
  }
  return moved;
}

/// Copies a host page into device pages somewhere else, which then move under its addresses.
bool Pool::move_to_device(const Miss& miss, Range home) {
  Area& area = *miss.area;
  PlanLimits limits = limits_for(miss);
  limits.page = home.size;
  limits.smallest_page = traits_.granularity;
  limits.exact = true;
  Block* staging = add_block(miss, limits);
  if (staging == nullptr) return false;
  const Range source = staging->range();
  // Nothing else runs under the lock, and a failure leaves these pages idle.
  Block& idle = area.give_back(*staging);
  driver_->copy(copy_stream(), source.start, home);
  insist([&] { wait_for(*driver_, copy_stream()); });
  if (!pages_.replace(home, source.start)) return false;
  log(Action::unmap, source, area, miss.caller);
  area.punch(idle, source);
  remove_held(area, home.size, Place::host);
  return true;
}

}  // namespace torch_pool
