#pragma once

#include <array>
#include <chrono>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/descriptor.h"
#include "base/units.h"

namespace torch_pool {

/// Few enough to stay well under the usual limit of 1,024 open descriptors.
inline constexpr std::size_t kPagesPerReply = 128;

struct PageRequest {
  std::int64_t device = 0;
  Address block{};
  std::uint64_t serial = 0;
  Bytes offset = 0;
};

/// It travels with one descriptor for each page, or with none and a reason.
struct PageReply {
  std::array<Bytes, kPagesPerReply> sizes{};
  std::array<char, 256> error{};
};

/// One end of a Unix socket to a process of the same user. Failures throw `Error`.
class Channel {
 public:
  using Seconds = std::chrono::seconds;

  [[nodiscard]] static Descriptor listen(const std::string& path);
  /// Empty if nothing listens at `path` any more.
  [[nodiscard]] static std::optional<Channel> connect(const std::string& path, Seconds patience);
  [[nodiscard]] static Channel accept(const Descriptor& listener, Seconds patience);

  void send(std::span<const std::byte> message, std::span<const int> descriptors = {}) const;
  /// Fills all of `message`, and returns the descriptors that came with it.
  [[nodiscard]] std::vector<Descriptor> receive(std::span<std::byte> message) const;

 private:
  Channel(Descriptor socket, Seconds patience);
  void require_same_user() const;

  Descriptor socket_;
};

}  // namespace torch_pool
