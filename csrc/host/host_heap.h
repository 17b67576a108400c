#pragma once

#include <map>

#include "arena/arena_lock.h"
#include "driver/stream_calls.h"
#include "host/host_cache.h"

namespace torch_pool {

/// Host memory for tensors that have left the device whole. Each gets one run of addresses that
/// kernels can use. Its pages count against the `offload` setting. Not thread-safe.
class HostHeap {
 public:
  HostHeap(SharedArena& arena, PageStore& pages, HostCache& cache, StreamCalls& driver)
      : arena_(arena), pages_(pages), cache_(cache), driver_(driver) {}
  HostHeap(const HostHeap&) = delete;
  HostHeap& operator=(const HostHeap&) = delete;

  /// Later work on `writer` waits for whatever used these bytes before. Every call must name the
  /// same stream. Empty if the host has no room.
  [[nodiscard]] std::optional<Address> take(Bytes size, Stream writer);
  /// `users` pass when nothing but that stream uses the range any more.
  void put(Range range, Events users);
  /// Gives the free pages at its end to the cache. The device must be idle.
  void shrink();
  /// The same for all pages, in use or not.
  void release_everything();
  [[nodiscard]] Bytes size() const { return backed_; }

 private:
  [[nodiscard]] bool grow(Bytes size);
  void add_free(Range range);
  void drop_pages_from(Address start);

  SharedArena& arena_;
  PageStore& pages_;
  HostCache& cache_;
  StreamCalls& driver_;
  Range addresses_;
  Bytes backed_ = 0;
  HostPages mapped_;  ///< They tile the first `backed_` addresses.
  std::map<Address, Bytes> free_;
  std::map<Address, Events> busy_;  ///< Free, but queued work may use them.
};

}  // namespace torch_pool
