#pragma once

#include <chrono>
#include <filesystem>
#include <optional>

#include "base/uninherited.h"
#include "cooperation/job_status.h"

namespace torch_pool {

/// A job's socket. A message only saves time: what the sender wants is in its status, which the job
/// would read soon anyway. So a message may be lost, and nobody waits for an answer.
class WakeupSocket {
 public:
  enum class Message : std::uint8_t {
    look,  ///< Read the statuses again.
    trim,  ///< From `torch-pool trim`, or from a job that is starting.
  };

  /// Throws `Error`.
  explicit WakeupSocket(const std::filesystem::path& path);

  /// Never blocks or throws.
  static void send(const std::filesystem::path& path, Message message = Message::look);
  /// Waits for messages, and returns the strongest of those that have come. It drops messages that
  /// are malformed, of another version, or from another user.
  [[nodiscard]] std::optional<Message> listen(std::chrono::milliseconds timeout) const;

 private:
  Uninherited socket_;
};

}  // namespace torch_pool
