#pragma once

#include <memory>
#include <optional>
#include <span>

#include "arena/loans.h"
#include "arena/request.h"

namespace torch_pool {

/// A need for memory that no free block of its stream could meet, and how far it has got.
struct Miss {
  std::shared_ptr<Space> space;  ///< Keeps the area alive.
  Area* area = nullptr;
  Bytes size = 0;
  Caller caller{};
  bool at_limit = false;               ///< It may move pages of any size, and borrow the headroom.
  bool capturing = false;              ///< The asking stream is, whether PyTorch said so or not.
  bool may_move = true;                ///< If not, it takes new pages only.
  Epoch will_wait_for = 0;             ///< The stream waits for this fence if that meets the need.
  std::optional<Bytes> device_free{};  ///< What the device reported during this attempt.
  Point point{};
  bool may_borrow = true;  ///< It may take a loan or a private page.
  /// Spaces that are changing, but that this thread has to itself with their pages in place.
  std::span<Space* const> own_spaces{};
  Bytes proven_free = 0;  ///< What the device gave when asked, whatever it reports.
};

}  // namespace torch_pool
