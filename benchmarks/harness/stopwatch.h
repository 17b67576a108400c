#pragma once

#include <chrono>

namespace torch_pool {

struct Stopwatch {
  using Clock = std::chrono::steady_clock;

  [[nodiscard]] double nanoseconds_each(std::size_t count) const {
    return std::chrono::duration<double, std::nano>(Clock::now() - start).count() /
           static_cast<double>(count);
  }

  Clock::time_point start = Clock::now();
};

}  // namespace torch_pool
