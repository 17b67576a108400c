#include "features/headroom.h"

namespace torch_pool {

bool Headroom::is_helped_by(const Block& block) const {
  const Area& area = area_of(block);
  if (area.backing != Backing::paged || !area.space.can_give() ||
      arena_.reservable_bytes() <= pages_.budget.floor()) {
    return false;
  }
  return !block.is_free() || pages_.table.whole_pages_in(block.range()).size > 0;
}

bool Headroom::start_repaying() {
  if (owed() == 0) return false;
  const Epoch epoch = order_.timeline.now();
  order_.timeline.record();
  if (!order_.timeline.covers(epoch)) return false;
  // Unmapping would have to wait for any other thread that is mapping.
  return !arena_.transit().is_idle() || repay();
}

bool Headroom::repay() {
  if (owed() == 0 || order_.captures.any()) return false;
  const bool tried = order_.driver.attempt([&] {
    order_.timeline.poll();
    reclaimer_.collect_pending();
    reclaimer_.release_pages(kMainPool, owed(), {});
  });
  return tried && owed() > 0 && !order_.timeline.outstanding().empty();
}

Bytes Headroom::owed() const {
  const Arena::Lock lock = arena_.lock();
  return pages_.budget.owed();
}

}  // namespace torch_pool
