#pragma once

#include <array>
#include <chrono>
#include <mutex>

#include "arena/arena_lock.h"
#include "host/host_copy.h"

namespace torch_pool {

/// Copies between the device and the host beside the job's kernels, on one stream for each way.
/// No stream that it is given may be capturing.
class AsyncCopier {
 public:
  /// A copy of some bytes in host pages, which go back to the cache with it.
  struct Copy {
    std::vector<HostCopy> parts;  ///< Their ranges count from zero.
    std::vector<std::shared_ptr<HostPage>> pages;
    std::shared_ptr<Event> sent;
    Address from{};
    Bytes size = 0;
  };

  AsyncCopier(SharedArena& arena, HostCache& cache, StreamCalls& driver)
      : arena_(arena), cache_(cache), driver_(driver) {}
  AsyncCopier(const AsyncCopier&) = delete;
  AsyncCopier& operator=(const AsyncCopier&) = delete;
  ~AsyncCopier();

  /// Whether it is a live block that no graph or other process counts on.
  [[nodiscard]] bool can_send(Address block);
  /// Copies the first `size` bytes of a live block, after the work queued on `stream`. The block
  /// may be freed at once. Null unless `can_send`, or if the host has no room.
  [[nodiscard]] std::shared_ptr<Copy> send(Address block, Bytes size, Stream stream);
  /// If `block` is of `stream`, later work there waits for its copy. Once it is freed, that
  /// stream can then reuse it at once, and not at a time that differs from step to step.
  void await_sent(const Copy& saved, Address block, Stream stream);

  // Each of these starts after the work queued on `stream`, and returns the event of its end. Both
  // ends must stay live until that has been waited for.

  [[nodiscard]] std::shared_ptr<Event> fetch(const Copy& saved, Address to, Stream stream);
  /// From a block that is on the host, or partly so.
  [[nodiscard]] std::shared_ptr<Event> copy_in(Address to, Range from, Stream stream);
  /// Into such a block.
  [[nodiscard]] std::shared_ptr<Event> copy_out(Address to, Range from, Stream stream);

  /// Whether it has copied anything in the last `time`.
  [[nodiscard]] bool was_used_within(std::chrono::seconds time);

 private:
  enum class Way : std::uint8_t { out, in };

  /// The stream for one way, made to wait for the work queued on `after`.
  [[nodiscard]] Stream start(Way way, Stream after);
  void follow(Stream waiting, Stream after);
  /// A block may still be being written on the stream that it was allocated on.
  void follow_owner(Stream waiting, Address block, Stream followed);
  [[nodiscard]] bool find_room(Copy& saved);
  [[nodiscard]] std::shared_ptr<HostPage> take_page(Bytes needed);
  /// Cuts a range where it passes from host pages to device pages, or back.
  [[nodiscard]] std::vector<Range> stretches_of(Range range);
  [[nodiscard]] std::shared_ptr<Event> end_of(Stream stream);

  SharedArena& arena_;
  HostCache& cache_;
  StreamCalls& driver_;
  std::mutex mutex_;  ///< For the members below. It is held across driver calls.
  std::array<std::optional<Stream>, 2> streams_;
  std::weak_ptr<HostPage> filling_;  ///< The page that the next copy starts in.
  Bytes filled_ = 0;
  std::optional<std::chrono::steady_clock::time_point> last_used_;
};

}  // namespace torch_pool
