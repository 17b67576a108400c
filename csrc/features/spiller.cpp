#include "features/spiller.h"

namespace torch_pool {
namespace {

/// Host pages are slow to make, so those that are idle wait this long for the spike to go on.
constexpr std::chrono::milliseconds kSpikeIsOver{250};

/// Addresses outside every heap, for as long as it lives.
class Scratch {
 public:
  Scratch(PageStore& pages, Bytes size)
      : pages_(pages), start_(pages.driver.reserve_addresses(size)), size_(size) {}
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch() {
    if (!start_) return;
    const Range range{*start_, size_};
    const auto give_back = [&] {
      pages_.mapper.unmap(range);
      pages_.driver.free_addresses(range);
    };
    pages_.driver.attempt([&] { pages_.driver.insist(give_back); });
  }

  /// Empty if the process has too few addresses left.
  [[nodiscard]] std::optional<Address> start() const { return start_; }

 private:
  PageStore& pages_;
  std::optional<Address> start_;
  Bytes size_;
};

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

void Spiller::forget_probe() {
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
  if (spilled == 0 || std::exchange(announced_, true)) return;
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
  Bytes in_use = arena_.ledger().on_host();
  for (const Area* area : arena_.spaces().spill().areas()) {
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
  if (arena_.ledger().on_host() == 0) return false;
  if (std::chrono::steady_clock::now() < last_spill_ + kSpikeIsOver || order_.captures.any())
    return true;
  lock.unlock();
  return order_.driver.attempt([&] {
    order_.timeline.poll();
    reclaimer_.collect_pending();
    reclaimer_.release_idle_host_pages({});
  }) && !order_.timeline.outstanding().empty();
}

Bytes Spiller::unspill(const Caller& caller) {
  if (const Arena::Lock lock = arena_.lock(); arena_.ledger().on_host() == 0) return 0;
  migrations_.wait_for_device(caller.stream, "unspill");
  reclaimer_.release_idle_host_pages(caller);
  const Bytes device_free = pages_.driver.free_memory();
  Arena::Lock lock = arena_.lock();
  const bool is_short = arena_.ledger().on_host() > pages_.budget.room_at_limit(device_free);
  lock.unlock();
  // The idle pages may be too large to take the place of the host's.
  if (is_short) reclaimer_.release_idle_pages(caller);

  Space& space = arena_.spaces().spill();
  const Migrations::Turn turn(migrations_, [&] {
    if (!space.is_present()) throw PauseError("cannot unspill while the pool is paused");
    return std::vector{&space};
  });
  migrations_.wait_for_device(caller.stream, "unspill");
  const std::vector<std::pair<Area*, Range>> homes = host_pages();
  Bytes largest = pages_.driver.traits().granularity;
  for (const auto& [area, home] : homes) largest = std::max(largest, home.size);
  const Scratch scratch(pages_, largest);
  const std::optional<Address> start = scratch.start();
  if (!start) return 0;
  Bytes moved = 0;
  for (const auto& [area, home] : homes) {
    const Miss miss{space.shared_from_this(), area, home.size, {Stream{}, caller.origin}, true};
    if (promote(turn, miss, home, *start)) moved += home.size;
  }
  return moved;
}

std::vector<std::pair<Area*, Range>> Spiller::host_pages() const {
  const Arena::Lock lock = arena_.lock();
  std::vector<std::pair<Area*, Range>> found;
  for (Area* area : arena_.spaces().spill().areas()) {
    for (const Range& stretch : area->backed_stretches()) {
      for (const auto& [home, place] : pages_.table.homes_in(stretch)) {
        if (place == Place::host) found.emplace_back(area, home);
      }
    }
  }
  return found;
}

/// Maps a host page at `scratch` too, puts device pages under its home, and copies into them.
bool Spiller::promote(const Migrations::Turn& turn, Miss miss, Range home, Address scratch) {
  Arena::Lock lock = arena_.lock();
  Page& page = pages_.table.page_at(home.start);
  lock.unlock();
  const auto put_back = [&] {
    if (pages_.mapper.page_at(home.start) != &page)
      pages_.driver.insist([&] { pages_.mapper.map(home.start, page); });
  };
  pages_.mapper.map(scratch, page);
  const std::array slots{Slot{home, home.size}};
  const Grower::Steps steps{
      .decide = [&] { return planner_.for_slots(miss, slots, 0); },
      .finish =
          [&](Block* /*none*/, Address /*none*/) {
            arena_.add_held(*miss.area, home.size);
            arena_.remove_held(*miss.area, home.size, Place::host);
          },
      .fill =
          [&](Range part) {
            order_.driver.copy(turn.stream(), part.start,
                               {scratch + (part.start - home.start), part.size});
          },
      .wait_for_copies = [&] { turn.wait_for_copies(); },
  };
  try {
    if (grower_.grow(miss, steps)) return true;
  } catch (const DriverError&) {
    put_back();
    throw;
  }
  put_back();
  return false;
}

}  // namespace torch_pool
