#pragma once

#include <cstdlib>
#include <mutex>

#include "arena/arena.h"
#include "pages/transit.h"

namespace torch_pool {

/// The pool's lock while it is held, and the only way to the `Arena` that it guards.
///
/// Note [The pool's lock]. It is held for a few lines at a time, and never across a call of the
/// driver or of foreign code. A function that needs it takes it as an argument. A function of the
/// pool's parts that has no such argument takes the lock itself, and is safe from any thread.
class ArenaLock {
 public:
  [[nodiscard]] Arena& operator*() const {
    require_held();
    return *arena_;
  }
  Arena* operator->() const { return &**this; }
  void lock() { lock_.lock(); }
  void unlock() { lock_.unlock(); }

  /// Aborts between `unlock` and `lock`, in a checked build.
  void require_held() const {
    if (SpinLock::kChecked && !lock_.owns_lock()) std::abort();
  }

 private:
  friend class SharedArena;
  ArenaLock(SpinLock& mutex, Arena& arena) : lock_(mutex), arena_(&arena) {}

  std::unique_lock<SpinLock> lock_;
  Arena* arena_;
};

/// Anything else that the pool's lock guards. Call it with the lock to get at the value.
template <typename Value>
class UnderLock {
 public:
  template <typename... Arguments>
  explicit UnderLock(Arguments&&... arguments) : value_(std::forward<Arguments>(arguments)...) {}

  [[nodiscard]] Value& operator()(const ArenaLock& lock) {
    lock.require_held();
    return value_;
  }

 private:
  Value value_;
};

/// An `Arena` as threads share it.
class SharedArena {
 public:
  SharedArena(const DeviceTraits& traits, StreamOrder& order, const Grants& grants)
      : arena_(traits, order, grants) {}

  [[nodiscard]] ArenaLock lock() { return {mutex_, arena_}; }
  /// Locks once no thread is swapping the pages of `space`.
  [[nodiscard]] ArenaLock lock_unchanging(const Space& space);
  /// The same for the main space, which must not change while a space is made.
  [[nodiscard]] ArenaLock lock_unchanging() { return lock_unchanging(arena_.spaces().main()); }
  /// The same, and throws `PauseError` if the space is paused.
  [[nodiscard]] ArenaLock lock_present(const Space& space);
  /// The live block around `address`, or null, once no thread is swapping the pages of its space.
  /// It may give up the lock meanwhile.
  [[nodiscard]] Block* unchanging_block_around(ArenaLock& lock, Address address);
  /// The space and the area that serve a request. It makes them if need be. Throws `PauseError`.
  [[nodiscard]] std::pair<std::shared_ptr<Space>, Area*> locate(const Request& request);

  [[nodiscard]] Transit& transit() { return transit_; }
  /// Whether any route leads to a pool that belongs to a region. Takes no lock.
  [[nodiscard]] bool routes_into_region() { return arena_.routes().any_into_region(); }

 private:
  SpinLock mutex_;
  Arena arena_;
  Transit transit_;
};

}  // namespace torch_pool
