#pragma once

#include <chrono>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/descriptor.h"
#include "base/errors.h"
#include "base/uninherited.h"

namespace torch_pool {

/// A Unix socket to a process of the same user, which a forked child does not inherit. Failures
/// throw `Error`.
class Channel {
 public:
  using Words = std::vector<std::uint64_t>;
  struct HungUp : Error {
    HungUp() : Error("the other process hung up") {}
  };

  /// In one message. The descriptors stay well under the usual limit of 1,024 open ones.
  static constexpr std::size_t kMostWords = 4096;
  static constexpr std::size_t kMostDescriptors = 128;

  [[nodiscard]] static Descriptor listen(const std::string& path);
  /// Empty if nothing listens at `path` any more. It does not wait to be accepted.
  [[nodiscard]] static std::optional<Channel> connect(const std::string& path);

  void send(const Words& words, std::span<const Descriptor> descriptors = {}) const;
  /// `descriptors` gets those that came with the message.
  [[nodiscard]] Words receive(std::vector<Descriptor>* descriptors = nullptr) const;
  /// Returns when `receive` will not wait. If that takes a minute it hangs up and throws, because a
  /// late answer would be taken for the next one.
  void await_answer() const;

  /// Whether a message, or the end of the connection, comes within `time`, which may be -1 ms for
  /// no limit.
  [[nodiscard]] bool is_readable(std::chrono::milliseconds time = {}) const;
  /// Whether `send` would return at once.
  [[nodiscard]] bool is_writable() const;
  [[nodiscard]] bool has_hung_up() const;
  /// Also ends the waits of this process's other threads.
  void hang_up() const;

 private:
  Channel();
  void require_same_user() const;
  [[nodiscard]] bool is_ready_for(short events, std::chrono::milliseconds time = {}) const;

  std::unique_ptr<Uninherited> socket_;
};

}  // namespace torch_pool
