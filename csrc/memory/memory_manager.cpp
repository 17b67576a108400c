#include "memory/memory_manager.h"

#include "base/process.h"
#include "pool/thread_state.h"

namespace torch_pool {

Address MemoryManager::allocate(Bytes size, Stream stream) {
  require_own_process();
  require_open();
  // Unlocked, because the pool may wait for another thread to free, or run a hook that does.
  const Request request{size, {stream}, Backing::paged, this_thread.region};
  const Address address = guard_->pool().allocate(request).block.start;
  const std::scoped_lock lock(mutex_);
  if (closed_) guard_->pool().free(address);
  require_open();
  owned_.insert(address, *this);
  return address;
}

void MemoryManager::free(Address address) {
  if (in_forked_child()) return;
  const std::scoped_lock lock(mutex_);
  require_open();
  if (address == Address{}) throw InvalidPointer("cannot free a null pointer");
  if (owned_.extract(address) == nullptr) {
    throw InvalidPointer(format_address(address) +
                         " was freed already, or did not come from this MemoryManager");
  }
  guard_->pool().free(address);
}

void MemoryManager::close() {
  if (in_forked_child()) return;
  const std::scoped_lock lock(mutex_);
  closed_ = true;
  std::exchange(owned_, {}).for_each([&](Address address, auto&) { guard_->pool().free(address); });
}

void MemoryManager::require_open() const {
  if (closed_) throw UseAfterClose("this MemoryManager is closed");
}

}  // namespace torch_pool
