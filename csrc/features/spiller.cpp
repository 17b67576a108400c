#include "features/spiller.h"

namespace torch_pool {
namespace {

/// Host pages are slow to make, so those that are idle wait this long for the spike to go on.
constexpr std::chrono::milliseconds kSpikeIsOver{250};

}  // namespace

void Spiller::probe() {
  Arena::Lock lock = arena_.lock();
  if (pages_.budget.spill_limit() == 0 || host_pages_ != HostPages::unknown) return;
  const bool paging = arena_.is_paging() && pages_.driver.traits().has_virtual_memory;
  lock.unlock();
  const std::optional<std::string> trouble =
      paging ? trouble_with_host_pages(pages_.driver) : "virtual memory is off";
  lock.lock();
  if (host_pages_ != HostPages::unknown) return;
  host_pages_ = trouble ? HostPages::missing : HostPages::present;
  pages_.budget.set_spilling(!trouble && pages_.budget.spill_limit() > 0);
  lock.unlock();
  if (!trouble) return;
  warn_("torch_pool cannot spill on GPU " + std::to_string(pages_.driver.traits().ordinal) +
        ", which has no host-backed pages (" + *trouble +
        "). A request that does not fit will raise the usual error.");
}

void Spiller::apply(const Settings& before, const Settings& after) {
  warns_ = !after.offload;  // Offloading brings the memory back itself, and has its own warning.
  if (after.spill == before.spill && after.offload == before.offload &&
      after.virtual_memory == before.virtual_memory) {
    return;
  }
  host_pages_ = HostPages::unknown;
  pages_.budget.set_spilling(false);
}

bool Spiller::suits(const Miss& miss) const {
  return host_pages_ != HostPages::missing && miss.space->is_main() &&
         miss.area->backing == Backing::paged;
}

bool Spiller::may_spill(const Miss& miss) const {
  return pages_.budget.spill_limit() > 0 && host_pages_ == HostPages::present && suits(miss);
}

std::optional<Receipt> Spiller::serve(const Miss& failed, const Request& request) {
  Arena::Lock lock = arena_.lock();
  if (!may_spill(failed)) return std::nullopt;
  Space& space = arena_.spaces().spill();
  Miss miss{space.shared_from_this(),
            &space.area(Backing::paged, failed.area->size_class),
            failed.size,
            failed.caller,
            true,
            failed.capturing};
  const bool waiting_helps = !order_.pending.empty() || planner_.could_use_fence(miss);
  last_spill_ = std::chrono::steady_clock::now();
  lock.unlock();
  if (waiting_helps) reclaimer_.drain();

  std::optional<Receipt> receipt;
  const auto hand_out = [&](Block* block, Address start) {
    Block& taken = miss.area->take_part(*block, {start, miss.size});
    receipt = arena_.hand_out(taken, request.size, request.caller.origin);
  };
  const Bytes host_spare = pages_.driver.host_memory().spare();
  // A device need not be able to give all that it reports free.
  for (const Bytes margin : {Bytes{0}, 64 * kMiB, kUnlimited}) {
    const auto decide = [&] { return planner_.for_spill(miss, host_spare, margin); };
    if (grower_.grow(miss, {decide, hand_out})) break;
  }
  if (receipt) announce(receipt->block.start);
  return receipt;
}

/// Warns of the first spill. If the warning is raised as an error, the block is freed again.
void Spiller::announce(Address block) {
  Arena::Lock lock = arena_.lock();
  sample();
  const Bytes spilled = arena_.ledger().stats().spilled_bytes.current;
  if (spilled == 0 || !warns_ || std::exchange(announced_, true)) return;
  const Bytes limit = pages_.budget.spill_limit();
  lock.unlock();
  try {
    warn_("torch_pool ran out of memory on GPU " + std::to_string(pages_.driver.traits().ordinal) +
          ", and spilled " + format_size(spilled) + " to host memory; it may spill up to " +
          format_size(limit) +
          ". Kernels that use spilled tensors run much slower. torch_pool.stats() shows how much is"
          " spilled, and torch_pool.unspill() brings it back.");
  } catch (...) {
    lock.lock();
    arena_.retire(*arena_.extract(block), nullptr);
    throw;
  }
}

void Spiller::sample() {
  Bytes in_use = spilled_pages();
  for (const Area* area : arena_.spaces().spill().areas()) {
    if (in_use == 0) break;
    for (const Block* block : area->free_blocks(pages_.driver.traits().granularity)) {
      for (const auto& [home, place] : pages_.table.homes_in(block->range())) {
        in_use -= place == Place::host ? home.size : 0;
      }
    }
  }
  arena_.ledger().stats().spilled_bytes.set(in_use);
}

bool Spiller::tidy() {
  Arena::Lock lock = arena_.lock();
  if (spilled_pages() == 0) return false;
  if (std::chrono::steady_clock::now() < last_spill_ + kSpikeIsOver || order_.captures.any())
    return true;
  lock.unlock();
  return order_.driver.attempt([&] {
    order_.timeline.poll();
    reclaimer_.collect_pending();
    reclaimer_.release_idle_host_pages({});
  }) && !order_.timeline.outstanding().empty();
}

}  // namespace torch_pool
