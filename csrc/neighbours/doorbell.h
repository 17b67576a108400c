#pragma once

#include <chrono>
#include <filesystem>
#include <optional>

#include "neighbours/card.h"
#include "neighbours/uninherited.h"

namespace torch_pool {

/// A job's socket. A ring only saves time: what the ringer wants is on its card, which the job
/// would read soon anyway. So a ring may be lost, and nobody waits for an answer.
class Doorbell {
 public:
  enum class Ring : std::uint8_t {
    look,  ///< Read the cards again.
    trim,  ///< From `torch-pool trim`.
  };

  /// Throws `Error`.
  explicit Doorbell(const std::filesystem::path& path);

  /// Never blocks or throws.
  static void ring(const std::filesystem::path& path, Ring ring = Ring::look);
  /// Waits for rings, and returns the strongest of those that have come. It drops messages that are
  /// malformed, of another version, or from another user.
  [[nodiscard]] std::optional<Ring> listen(std::chrono::milliseconds patience) const;

 private:
  Uninherited socket_;
};

}  // namespace torch_pool
