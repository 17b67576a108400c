#include "arena/arena_lock.h"

namespace torch_pool {

ArenaLock SharedArena::lock_unchanging(const Space& space) {
  for (;; transit_.wait()) {
    if (ArenaLock held = lock(); space.presence != Presence::changing) return held;
  }
}

ArenaLock SharedArena::lock_present(const Space& space) {
  ArenaLock held = lock_unchanging(space);
  if (space.is_present()) return held;
  throw PauseError("cannot allocate while " + subject_of(space.tag) +
                   " is paused; call torch_pool.resume() first");
}

Block* SharedArena::unchanging_block_around(ArenaLock& lock, Address address) {
  Block* block = lock->live_block_around(address);
  if (block == nullptr || !area_of(*block).is_absent()) return block;
  const std::shared_ptr<Space> space = area_of(*block).space.shared_from_this();
  lock.unlock();
  lock = lock_unchanging(*space);
  return lock->live_block_around(address);
}

std::pair<std::shared_ptr<Space>, Area*> SharedArena::locate(const Request& request) {
  const std::shared_ptr<Space> space =
      lock_unchanging()->find_space(request, true)->shared_from_this();
  return {space, &lock_present(*space)->area_in(*space, request)};
}

}  // namespace torch_pool
