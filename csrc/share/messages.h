#pragma once

#include <array>
#include <bitset>

#include "pages/page.h"
#include "share/channel.h"

namespace torch_pool {

// What a receiver and a sender say to each other. A receiver has two connections. On one it sends
// `PageRequest`s and gets `PageReply`s. On the other it subscribes once, and then gets `Recall`s.

inline constexpr std::size_t kPagesPerReply = Channel::kMostDescriptors;
using PageChoice = std::bitset<kPagesPerReply>;

struct PageRequest {
  enum class Kind : std::uint8_t { pages, subscribe };

  Kind kind = Kind::pages;
  std::int64_t device = 0;
  Address block{};
  std::uint64_t serial = 0;
  Bytes offset = 0;
  PageChoice with_descriptor{};
};

/// It travels with the descriptors that were asked for. Without pages, it gives a reason.
struct PageReply {
  std::size_t count = 0;
  std::array<SharedPage, kPagesPerReply> pages{};
  std::array<char, 256> error{};
};

/// Pages that the sender has released. The receiver lets go of them, and answers with one byte.
struct Recall {
  bool only_asks = false;  ///< The pages stay, and the byte says whether a tensor uses any.
  std::size_t count = 0;
  std::array<PageName, 512> pages{};
};

}  // namespace torch_pool
