#pragma once

#include <map>
#include <mutex>

#include "pool/pool.h"

namespace torch_pool {

/// Follows the bytes live over stretches of time that may nest or overlap. Safe from any thread.
///
/// The pool keeps one peak for all of them, so that a hit costs the same however many are open.
class Scopes {
 public:
  enum class Id : std::uint64_t {};

  struct Reading {
    Bytes start = 0;
    Bytes current = 0;
    Bytes peak = 0;
  };

  explicit Scopes(Pool& pool) : pool_(pool) {}

  [[nodiscard]] Id open() {
    const std::scoped_lock lock(mutex_);
    const Bytes live = catch_up();
    return open_.emplace(Id{++opened_}, Reading{live, live, live}).first->first;
  }

  [[nodiscard]] Reading read(Id id) {
    const std::scoped_lock lock(mutex_);
    catch_up();
    return open_.at(id);
  }

  void close(Id id) {
    const std::scoped_lock lock(mutex_);
    open_.erase(id);
  }

 private:
  Bytes catch_up() {
    const auto [peak, live] = pool_.observation().take_recent_peak(Ledger::Reader::scopes);
    for (auto& [id, reading] : open_) reading = {reading.start, live, std::max(reading.peak, peak)};
    return live;
  }

  Pool& pool_;
  std::mutex mutex_;
  std::map<Id, Reading> open_;
  std::uint64_t opened_ = 0;
};

}  // namespace torch_pool
