#pragma once

#include <chrono>
#include <optional>
#include <span>
#include <string>
#include <tuple>
#include <type_traits>
#include <vector>

#include "base/descriptor.h"
#include "base/errors.h"

namespace torch_pool {

/// One end of a Unix socket to a process of the same user. Failures throw `Error`.
///
/// A message is one plain value, which both ends know the type of.
class Channel {
 public:
  using Patience = std::chrono::milliseconds;
  struct HungUp : Error {
    HungUp() : Error("the other process hung up") {}
  };

  /// In one message. Few enough to stay well under the usual limit of 1,024 open ones.
  static constexpr std::size_t kMostDescriptors = 128;

  [[nodiscard]] static Descriptor listen(const std::string& path);
  /// Empty if nothing listens at `path` any more. No call waits for longer than `patience`.
  [[nodiscard]] static std::optional<Channel> connect(const std::string& path, Patience patience);
  [[nodiscard]] static Channel accept(const Descriptor& listener, Patience patience);

  template <typename Message>
  void send(const Message& message, std::span<const int> descriptors = {}) const {
    static_assert(std::is_trivially_copyable_v<Message>);
    send_bytes(std::as_bytes(std::span(&message, 1)), descriptors);
  }
  /// `descriptors` gets those that came with it.
  template <typename Message>
  Message receive(std::vector<Descriptor>* descriptors = nullptr) const {
    Message message{};
    std::vector<Descriptor> came = receive_bytes(std::as_writable_bytes(std::span(&message, 1)));
    if (descriptors != nullptr) *descriptors = std::move(came);
    return message;
  }
  /// The same, with no limit on the wait.
  template <typename Message>
  [[nodiscard]] Message receive_whenever() const {
    std::ignore = is_readable(Patience{-1});
    return receive<Message>();
  }

  /// Whether a message, or the end of the connection, comes within `patience`.
  [[nodiscard]] bool is_readable(Patience patience = {}) const;
  /// Also ends the waits of this process's other threads.
  void hang_up() const;
  [[nodiscard]] int descriptor() const { return socket_.get(); }

 private:
  Channel(Descriptor socket, Patience patience);
  void require_same_user() const;
  void send_bytes(std::span<const std::byte> message, std::span<const int> descriptors) const;
  [[nodiscard]] std::vector<Descriptor> receive_bytes(std::span<std::byte> message) const;

  Descriptor socket_;
};

}  // namespace torch_pool
