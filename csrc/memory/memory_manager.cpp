#include "memory/memory_manager.h"

#include "arena/thread_state.h"
#include "base/process.h"

namespace torch_pool {
namespace {

constexpr const char* kClosed = "this MemoryManager is closed";

}  // namespace

Address MemoryManager::allocate(Bytes size, Stream stream) {
  require_own_process();
  require_open();
  // Unlocked, because the pool may wait for another thread to free, or run a hook that does.
  const Request request{size, {stream}, Backing::paged, this_thread.region};
  const Address address = guard_->pool().allocate(request).block.start;
  if (const std::scoped_lock lock(mutex_); !closed_) {
    owned_.insert(address, *this);
    return address;
  }
  guard_->pool().free(address);
  throw UseAfterClose(kClosed);
}

void MemoryManager::free(Address address) {
  if (in_forked_child()) return;
  std::unique_lock lock(mutex_);
  require_open();
  if (address == Address{}) throw InvalidPointer("cannot free a null pointer");
  if (owned_.extract(address) == nullptr) {
    throw InvalidPointer(format_address(address) +
                         " was freed already, or did not come from this MemoryManager");
  }
  lock.unlock();
  guard_->pool().free(address);
}

void MemoryManager::close() {
  if (in_forked_child()) return;
  std::unique_lock lock(mutex_);
  closed_ = true;
  const AddressTable<MemoryManager> owned = std::exchange(owned_, {});
  lock.unlock();
  owned.for_each([&](Address address, auto&) { guard_->pool().free(address); });
}

void MemoryManager::require_open() const {
  if (closed_) throw UseAfterClose(kClosed);
}

}  // namespace torch_pool
