#include "host/spill.h"

namespace torch_pool {
namespace {

/// Host pages are slow to make, so those that are idle wait this long for the spike to go on.
constexpr std::chrono::milliseconds kSpikeIsOver{250};

Bytes spilled_pages(const ArenaLock& lock) {
  return lock->ledger().on_host() - lock->demoted().bytes();
}

}  // namespace

void Spill::probe() {
  ArenaLock lock = arena_.lock();
  if (lock->budget().spill_limit() == 0 || state_(lock).host_pages != Support::unknown) return;
  const bool paging = lock->is_paging() && pages_.driver.traits().has_virtual_memory;
  lock.unlock();
  const std::optional<std::string> trouble =
      paging ? trouble_with_host_pages(pages_.driver) : "virtual memory is off";
  lock.lock();
  if (state_(lock).host_pages != Support::unknown) return;
  state_(lock).host_pages = trouble ? Support::missing : Support::present;
  lock->budget().set_spilling(!trouble && lock->budget().spill_limit() > 0);
  lock.unlock();
  if (!trouble) return;
  warn_("torch_pool cannot spill on GPU " + std::to_string(pages_.driver.traits().ordinal) +
        ", which has no host-backed pages (" + *trouble +
        "). A request that does not fit will raise the usual error.");
}

void Spill::apply(const ArenaLock& lock, const Settings& before, const Settings& after) {
  state_(lock).warns =
      !after.offload;  // Offloading brings the memory back itself, and has its own warning.
  if (after.spill == before.spill && after.offload == before.offload &&
      after.virtual_memory == before.virtual_memory) {
    return;
  }
  state_(lock).host_pages = Support::unknown;
  lock->budget().set_spilling(false);
}

bool Spill::suits(const ArenaLock& lock, const Miss& miss) {
  return state_(lock).host_pages != Support::missing && miss.space->is_main() &&
         miss.area->backing == Backing::paged;
}

bool Spill::may_spill(const ArenaLock& lock, const Miss& miss) {
  return lock->budget().spill_limit() > 0 && state_(lock).host_pages == Support::present &&
         suits(lock, miss);
}

std::optional<Receipt> Spill::serve(const Miss& failed, const Request& request) {
  ArenaLock lock = arena_.lock();
  if (!may_spill(lock, failed)) return std::nullopt;
  Space& space = lock->spaces().spill();
  Miss miss{.space = space.shared_from_this(),
            .area = &space.area(Backing::paged, failed.area->size_class),
            .size = failed.size,
            .caller = failed.caller,
            .at_limit = true,
            .capturing = failed.capturing};
  const bool waiting_helps = !order_.pending.empty() || planner_(lock).could_use_fence(miss);
  state_(lock).last_spill = std::chrono::steady_clock::now();
  lock.unlock();
  if (waiting_helps) reclaimer_.drain();

  std::optional<Receipt> receipt;
  const auto hand_out = [&](const ArenaLock& held, Block* block, Address start) {
    Block& taken = miss.area->take_part(*block, {start, miss.size});
    receipt = held->hand_out(taken, request.size, request.caller.origin);
  };
  const Bytes host_spare = pages_.driver.host_memory().spare();
  // A device need not be able to give all that it reports free.
  for (const Bytes margin : {Bytes{0}, 64 * kMiB, kUnlimited}) {
    const auto decide = [&](const ArenaLock& held) {
      return planner_(held).for_spill(miss, host_spare, margin);
    };
    if (grower_.grow(miss, {decide, hand_out})) break;
  }
  if (receipt) announce(receipt->block.start);
  return receipt;
}

/// Warns of the first spill. If the warning is raised as an error, the block is freed again.
void Spill::announce(Address block) {
  ArenaLock lock = arena_.lock();
  const Bytes spilled = sample_spilled(lock);
  if (spilled == 0 || !state_(lock).warns || std::exchange(state_(lock).has_warned, true)) return;
  const Bytes limit = lock->budget().spill_limit();
  lock.unlock();
  try {
    warn_("torch_pool ran out of memory on GPU " + std::to_string(pages_.driver.traits().ordinal) +
          ", and spilled " + format_size(spilled) + " to host memory; it may spill up to " +
          format_size(limit) +
          ". Kernels that use spilled tensors run much slower. torch_pool.stats() shows how much is"
          " spilled, and torch_pool.unspill() brings it back.");
  } catch (...) {
    lock.lock();
    lock->retire(*lock->extract(block), nullptr);
    throw;
  }
}

Bytes sample_spilled(const ArenaLock& lock) {
  Bytes in_use = spilled_pages(lock);
  for (const Area* area : lock->spaces().spill().areas()) {
    if (in_use == 0) break;
    for (const Block* block : area->free_blocks(2 * kMiB)) {
      for (const auto& [home, place] : lock->table().homes_in(block->range())) {
        in_use -= place == Place::host ? home.size : 0;
      }
    }
  }
  lock->ledger().stats().spilled_bytes.set(in_use);
  return in_use;
}

bool Spill::tidy() {
  ArenaLock lock = arena_.lock();
  if (spilled_pages(lock) == 0) return false;
  if (std::chrono::steady_clock::now() < state_(lock).last_spill + kSpikeIsOver ||
      order_.captures.any())
    return true;
  lock.unlock();
  return order_.driver.attempt([&] {
    order_.timeline.poll();
    reclaimer_.collect_pending();
    reclaimer_.release_idle_host_pages({});
  }) && !order_.timeline.outstanding().empty();
}

}  // namespace torch_pool
