#pragma once

#include <map>

#include "pool/pool.h"

namespace torch_pool {

/// One block of the pool, which holds the copies of fixed tensors and is freed with this.
///
/// Those copies come and go across the ends of steps. In the job's own heap they would change its
/// layout from step to step, and at the limit each change moves pages. Not thread-safe.
class Staging {
 public:
  /// `total` counts it for as long as it lives.
  Staging(Pool& pool, Range block, Stream owner, Bytes& total)
      : pool_(pool), block_(block), users_{owner}, total_(total) {
    total_ += block_.size;
  }
  Staging(const Staging&) = delete;
  Staging& operator=(const Staging&) = delete;
  // NOLINTNEXTLINE(bugprone-exception-escape): only for a fault in the pool.
  ~Staging() {
    total_ -= block_.size;
    pool_.free(block_.start);
  }

  [[nodiscard]] Bytes size() const { return block_.size; }
  /// The streams that may have work on any part of it.
  [[nodiscard]] const std::vector<Stream>& users() const { return users_; }
  void add_user(Stream stream) {
    if (std::ranges::count(users_, stream) > 0) return;
    pool_.record_stream(block_.start, pool_.driver(), stream);
    users_.push_back(stream);
  }

  [[nodiscard]] std::optional<Address> find(Bytes size) const {
    Address at = block_.start;
    for (const auto& [start, taken] : taken_) {
      if (start - at >= size) break;
      at = start + taken;
    }
    return block_.contains({at, size}) ? std::optional(at) : std::nullopt;
  }
  void take(Range range) { taken_.emplace(range.start, range.size); }
  void put(Address start) { taken_.erase(start); }

 private:
  Pool& pool_;
  Range block_;
  std::vector<Stream> users_;
  Bytes& total_;
  std::map<Address, Bytes> taken_;
};

}  // namespace torch_pool
