#pragma once

#include <functional>

namespace torch_pool {

/// Sole owner of a file descriptor that a forked child closes at once. A child that kept a lock or
/// a socket open would hide its parent's death.
class Uninherited {
 public:
  /// `open` returns the descriptor, or -1 with `errno` set. No fork can happen meanwhile.
  explicit Uninherited(const std::function<int()>& open);
  Uninherited(const Uninherited&) = delete;
  Uninherited& operator=(const Uninherited&) = delete;
  ~Uninherited();

  /// Negative in a forked child, or if opening failed.
  [[nodiscard]] int get() const { return number_; }

 private:
  int number_ = -1;
};

}  // namespace torch_pool
