#include "arena/snapshot.h"

#include "arena/block_notes.h"

namespace torch_pool {

BlockView view_of(const Block& block) {
  if (!block.is_used()) return {block.range(), 0, BlockState::free, nullptr};
  return {block.range(), block.requested, block.state, stack_of(block)};
}

void append_segments(const Space& space, std::vector<SegmentView>& segments) {
  for (const Area* area : space.areas()) {
    area->for_each_block([&](const Block& block) {
      if (!block.is_backed()) return;
      const bool continues = block.before != nullptr &&
                             (area->backing == Backing::plain || block.before->lane == block.lane);
      if (!continues) {
        segments.push_back(
            {{block.address, 0}, stream_of(block), space.id, area->backing, area->size_class});
        const auto serial = area->segment_serials.find(block.address);
        if (serial != area->segment_serials.end()) segments.back().serial = serial->second;
      }
      segments.back().range.size += block.size;
      segments.back().blocks.push_back(view_of(block));
    });
  }
}

}  // namespace torch_pool
