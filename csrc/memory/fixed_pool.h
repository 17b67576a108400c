#pragma once

#include <deque>

#include "memory/buffer.h"

namespace torch_pool {

/// Splits one slab, which lives as long as this or any of its pieces does. Safe from any thread.
///
/// All free neighbours merge, whichever streams used them. A piece is ordered behind the earlier
/// users of its bytes: on its stream for device memory, and on the host for host memory.
class FixedPool : public std::enable_shared_from_this<FixedPool> {
 public:
  struct Usage {
    Bytes used = 0;
    Bytes largest_free = 0;
  };

  /// The slab's size must be a multiple of `kAlignment`.
  explicit FixedPool(std::shared_ptr<Buffer> slab);
  FixedPool(const FixedPool&) = delete;
  FixedPool& operator=(const FixedPool&) = delete;
  ~FixedPool();

  /// Throws `Exhausted`.
  [[nodiscard]] std::shared_ptr<Buffer> allocate(Bytes size, Stream stream);
  [[nodiscard]] Usage usage();

 private:
  class Piece;

  /// A piece that was freed while a stream may still have been using it.
  struct Freed {
    Range range;
    Stream stream{};
    /// Null for an external stream, which may be gone. Then a wait for the device takes its place.
    std::shared_ptr<Event> event;
  };

  [[nodiscard]] Usage measure() const;
  [[nodiscard]] std::vector<Freed> earlier_users_of(Range range);
  void give_back(Block& block, const std::vector<Stream>& users);
  void order_after(const std::vector<Freed>& earlier, Stream stream) const;

  std::shared_ptr<Buffer> slab_;
  std::mutex mutex_;
  Heap heap_;
  Bytes used_ = 0;
  std::deque<Freed> freed_;  ///< Oldest first.
};

}  // namespace torch_pool
