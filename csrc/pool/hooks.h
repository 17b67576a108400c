#pragma once

#include <functional>
#include <string>

#include "arena/request.h"
#include "pool/out_of_memory.h"

namespace torch_pool {

/// Tries to make room. True if the request is worth trying again.
using Remedy = std::function<bool(const Shortage&)>;

/// Why cold memory has to leave the device.
enum class ShedFor : std::uint8_t { request, budget };

/// What a job that does not fit may do about it, by its settings and on its device.
struct Means {
  bool host = false;
  bool recompute = false;

  [[nodiscard]] bool any() const { return host || recompute; }
  /// With no host memory to tide it over, the first overflow needs a tape of all that came before.
  [[nodiscard]] bool need_tape() const { return recompute && !host; }
};

/// Offloading, as the pool sees it. It runs without the pool's lock, and may call the pool.
class Offloading {
 public:
  /// Smaller blocks are not worth the time that it takes to follow them.
  static constexpr Bytes kSmallest = kMiB;

  virtual ~Offloading() = default;
  /// Makes room for a request of some size, or sheds so many bytes, cold or not, to stay within
  /// the budget. True if it moved anything. The size is zero for a request that must spill anyway.
  virtual bool shed(Bytes size, ShedFor reason, const Caller& caller) = 0;
  /// Before each miss, while the means need a tape.
  virtual void keep_tape() = 0;
  /// Whether the calling thread is making a dropped tensor again. No code of the user's may run
  /// then.
  [[nodiscard]] virtual bool is_replaying() const = 0;
  /// These two surround each request of at least `kSmallest`, while `Pool::report_requests` is on.
  virtual void before_request(const Request& request) = 0;
  virtual void after_request(const Request& request, Range block) = 0;
  /// The cache is being emptied. True if the spare host pages will be needed again soon.
  virtual bool keeps_host_memory() = 0;
};

/// Memory that the pool may have to get from the device, and so from under its neighbours.
struct Need {
  Bytes size = 0;
  Caller caller{};
  Purpose purpose = Purpose::allocate;
  bool is_capturing = false;
  int failures = 0;  ///< How often the pool's own remedies have failed for it.
};

/// What came of asking the neighbours.
enum class Help : std::uint8_t {
  none,
  room,          ///< Try again, and ask again if that fails.
  all_there_is,  ///< Try once more.
};

/// Foreign code. It runs without the pool's lock, and may call the pool.
struct Hooks {
  std::function<void(const std::string&)> warn = [](const std::string&) {};
  /// Frees the blocks that other processes have let go of.
  std::function<void()> collect_shared{};
  /// Empties the cache of an earlier allocator. True if that gave memory back to the device.
  std::function<bool()> release_inherited = [] { return false; };
  /// Runs on the first miss after `prepare_on_next_miss`, and on later ones until it succeeds.
  std::function<void()> prepare{};
  /// Called before each miss or reservation is served. It returns when it is this job's turn to
  /// grow.
  std::function<void(const Need&)> await_turn = [](const Need&) {};
  /// Called when the pool's own remedies have failed, before any other.
  std::function<Help(const Need&)> ask_neighbours = [](const Need&) { return Help::none; };
  std::function<std::vector<Neighbour>()> list_neighbours{};
  /// Called when a request cannot be met. Its result is asked for remedies until it says no.
  std::function<Remedy()> recover{};
  std::function<void(const Shortage&)> failed{};
  /// Runs a swap that the user has asked for, while no other thread can touch device memory.
  std::function<void(const std::function<void()>&)> while_untouched =
      [](const std::function<void()>& swap) { swap(); };
  /// Null for a pool that only spills.
  std::function<Offloading*()> offloading = [] { return nullptr; };
  /// Asks for `watch_kept_headroom`, `repay_headroom` and `tidy_spill` to be called soon. It must
  /// not throw.
  std::function<void()> wants_tidying = [] {};
};

}  // namespace torch_pool
