#include "memory/memory_manager.h"

#include "base/process.h"

namespace torch_pool {

Address MemoryManager::allocate(Bytes size, Stream stream) {
  if (in_forked_child()) throw Error("a forked child cannot allocate on its parent's device");
  std::unique_lock lock(mutex_);
  require_open();
  // Unlocked, because the pool may wait for another thread to free, or run a hook that does.
  lock.unlock();
  const Address address = guard_->pool().allocate({size, {stream}}).block.start;
  lock.lock();
  if (closed_) guard_->pool().free(address);
  require_open();
  owned_.insert(address);
  return address;
}

void MemoryManager::free(Address address) {
  if (in_forked_child()) return;
  const std::scoped_lock lock(mutex_);
  require_open();
  if (address == Address{}) throw InvalidPointer("cannot free a null pointer");
  if (owned_.erase(address) == 0) {
    throw InvalidPointer(format_address(address) +
                         " was freed already, or did not come from this MemoryManager");
  }
  guard_->pool().free(address);
}

void MemoryManager::close() {
  if (in_forked_child()) return;
  const std::scoped_lock lock(mutex_);
  closed_ = true;
  for (const Address address : std::exchange(owned_, {})) guard_->pool().free(address);
}

void MemoryManager::require_open() const {
  if (closed_) throw UseAfterClose("this MemoryManager is closed");
}

}  // namespace torch_pool
