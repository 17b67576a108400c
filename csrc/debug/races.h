#pragma once

#include <optional>

#include "debug/site.h"
#include "debug/stream_clocks.h"
#include "ledger/stats.h"

namespace torch_pool {

/// The latest use of a tensor on one stream.
struct TensorUse {
  Stream stream{};
  StreamClocks::Moment moment;
  const Site* site = nullptr;
  Bytes size = 0;  ///< Of the tensor.
  const Site* allocated_at = nullptr;
};

/// A use of a freed tensor, and a use of a new one that may run at the same time in its memory.
struct Race {
  TensorUse earlier;
  TensorUse later;
  Stream owner{};  ///< Both were allocated on it.
};

/// Finds the races that reusing one device's memory can cause. Not thread-safe.
///
/// An allocator may give a freed block to the very next request of the same stream and size class.
/// Whether it does is luck. So each new tensor *inherits* the uses of all that were freed there,
/// and its own first use has to come after them.
class Races {
 public:
  /// One for each stream that has used the tensor.
  using Uses = std::vector<TensorUse>;

  Races(StreamClocks& clocks, int device) : clocks_(clocks), device_(device) {}

  /// A tensor of the stream `owner` is freed, and nothing holds it back for this use.
  void leave(Stream owner, const TensorUse& use);
  [[nodiscard]] Uses inherited_by(Stream owner, Bytes size) {
    return left_[{owner, size_class_of(size)}];
  }
  /// Each race is found once.
  [[nodiscard]] std::optional<Race> judge(Stream owner, const Uses& inherited,
                                          const TensorUse& first);

  /// Adds `use`, in place of an earlier one on the same stream.
  static void keep_latest(Uses& uses, const TensorUse& use);

 private:
  StreamClocks& clocks_;
  int device_;
  std::map<std::pair<Stream, SizeClass>, Uses> left_;
  std::map<Stream, std::uint64_t> found_;  ///< The count of the latest use that was in a race.
};

}  // namespace torch_pool
