#pragma once

#include <memory>
#include <vector>

#include "arena/space.h"
#include "heap/block.h"
#include "ledger/history.h"

namespace torch_pool {

struct BlockView {
  Range range;
  Bytes requested = 0;
  BlockState state = BlockState::free;
  std::shared_ptr<void> stack;
};

/// A plain segment, or backed addresses in a row that one stream owns. Its blocks tile it.
struct SegmentView {
  Range range;
  Stream stream{};
  PoolId pool;
  Backing backing = Backing::paged;
  SizeClass size_class = SizeClass::large;
  std::vector<BlockView> blocks{};
  std::int32_t serial = 0;  ///< Rises with each plain segment that the pool makes.
};

struct Snapshot {
  std::vector<SegmentView> segments;  ///< By address.
  std::vector<Record> history;
};

[[nodiscard]] BlockView view_of(const Block& block);

/// Appends the segments of every area of `space`.
void append_segments(const Space& space, std::vector<SegmentView>& segments);

}  // namespace torch_pool
