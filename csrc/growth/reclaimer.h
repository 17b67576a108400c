#pragma once

#include "arena/arena_lock.h"
#include "pages/page_store.h"

namespace torch_pool {

/// Takes back freed blocks, and gives idle pages, segments and addresses back to the device.
///
/// It collects a batch under the lock, and calls the driver without it. Only memory that is clean
/// goes back. `only` names one released private pool, or by default all that can give.
class Reclaimer {
 public:
  Reclaimer(SharedArena& arena, PageStore& pages, StreamOrder& order, SegmentCalls& segments,
            ActivityLog& activity)
      : arena_(arena), pages_(pages), order_(order), segments_(segments), activity_(activity) {}

  /// Frees the pending blocks whose streams are done with them. True if there were any.
  bool collect_pending();
  /// Waits on the host until all that was freed so far is clean. False, at once, during a capture.
  bool drain();
  /// Drains if that could gain anything.
  void drain_if_useful(const PoolId& only = kMainPool);

  /// Pages, addresses and segments.
  void release_idle(const Caller& caller, const PoolId& only = kMainPool);
  /// Pages and addresses.
  void release_idle_pages(const Caller& caller, const PoolId& only = kMainPool);
  void release_idle_host_pages(const Caller& caller);
  /// About `most` bytes of pages, but none that a reservation needs. Returns how many.
  Bytes release_pages(const PoolId& only, Bytes most, const Caller& caller,
                      Place place = Place::device);
  Bytes release_private_pages(Bytes most, const Caller& caller);
  /// Waits for each fence in turn, and releases the private pages that it has made clean. A drain
  /// would wait for those fences too, but with nothing to do meanwhile.
  void release_as_fences_pass(const Caller& caller);
  /// Removes the stale mappings that are idle, and gives back the ranges that hold nothing.
  void release_addresses(const std::function<bool(const Area&)>& chosen);
  /// Waits for the device, if there is a segment to free.
  void release_segments(const Caller& caller, const PoolId& only = kMainPool);
  /// Forgets the private pools that are released and empty.
  void drop_empty_pools();
  /// A hit never looks at the budget, so idle memory beyond it has to go.
  void shrink_to_limit(const Caller& caller);
  /// Live or not. Nothing else may use the pool any more. False if the device has failed.
  bool release_everything();

 private:
  struct Segment;

  [[nodiscard]] bool could_gain_by_waiting(const PoolId& only);
  Bytes release_pages_of(const PoolId& only, bool (*chosen_area)(const Area&), Bytes most,
                         const Caller& caller, Place place);
  void join_clean_neighbours(Stream stream, const PoolId& only);
  [[nodiscard]] std::vector<Segment> take_idle_segments(const Caller& caller, const PoolId& only);

  SharedArena& arena_;
  PageStore& pages_;
  StreamOrder& order_;
  SegmentCalls& segments_;
  ActivityLog& activity_;
};

}  // namespace torch_pool
