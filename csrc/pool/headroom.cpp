#include "pool/headroom.h"

namespace torch_pool {
namespace {

constexpr std::chrono::seconds kQuietEnough{2};

}  // namespace

bool Headroom::is_helped_by(const ArenaLock& lock, const Block& block) {
  if (lock->budget().keeps_headroom()) return !quiet_since_(lock);
  const Area& area = area_of(block);
  if (area.backing != Backing::paged || !area.space.can_give() ||
      lock->reservable_bytes() <= lock->budget().floor()) {
    return false;
  }
  return !block.is_free() || lock->table().whole_pages_in(block.range()).size > 0;
}

bool Headroom::start_repaying() {
  if (due() == 0) return watch_for_quiet();
  const Epoch epoch = order_.timeline.now();
  order_.timeline.record();
  if (!order_.timeline.covers(epoch)) return false;
  // Unmapping would have to wait for any other thread that is mapping.
  return !arena_.transit().is_idle() || repay();
}

bool Headroom::repay() {
  if (due() == 0 || order_.captures.any()) return false;
  const bool tried = order_.driver.attempt([&] {
    order_.timeline.poll();
    reclaimer_.collect_pending();
    reclaimer_.release_pages(kMainPool, due(), {});
  });
  return tried && due() > 0 && !order_.timeline.outstanding().empty();
}

bool Headroom::watch_for_quiet() {
  ArenaLock lock = arena_.lock();
  const std::optional<Clock::time_point> since = std::exchange(quiet_since_(lock), std::nullopt);
  if (lock->budget().owed() == 0 || !lock->budget().keeps_headroom()) return false;
  const std::uint64_t allocations = lock->ledger().stats().live_blocks.all.ever_added;
  const bool is_quiet = std::exchange(allocations_(lock), allocations) == allocations && since;
  if (!is_quiet || Clock::now() < *since + kQuietEnough) {
    quiet_since_(lock) = is_quiet ? since : Clock::now();
    return true;
  }
  lock->budget().stop_keeping_headroom();
  lock.unlock();
  order_.timeline.record();
  return false;
}

Bytes Headroom::due() const {
  const ArenaLock lock = arena_.lock();
  return lock->budget().keeps_headroom() ? 0 : lock->budget().owed();
}

}  // namespace torch_pool
