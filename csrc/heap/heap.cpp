#include "heap/heap.h"

#include <unordered_set>
#include <utility>

#include "base/errors.h"

namespace torch_pool {

Lane& Heap::find_or_add_lane(Stream stream) {
  if (const auto found = lanes_.find(stream); found != lanes_.end()) return found->second;
  // A job may make and destroy streams without end. PyTorch's own are fewer than this.
  constexpr std::size_t kLanesWorthASearch = 256;
  if (lanes_.size() >= std::max(kLanesWorthASearch, 2 * lanes_kept_)) drop_unused_lanes();
  Lane& added = lanes_[stream];
  added.stream = stream;
  return added;
}

void Heap::drop_unused_lanes() {
  std::unordered_set<const Lane*> used;
  for_each_block([&](const Block& block) { used.insert(block.lane); });
  std::erase_if(lanes_, [&](const auto& entry) { return !used.contains(&entry.second); });
  lanes_kept_ = lanes_.size();
  recent_ = nullptr;
}

Block& Heap::add_hole(Range range) { return add_range(range, BlockState::hole, holes_); }

Block& Heap::add_segment(Range range, Stream stream) {
  return add_range(range, BlockState::free, lane(stream));
}

Block& Heap::add_range(Range range, BlockState state, Lane& lane) {
  Block& block = records_.take();
  block = Block{};
  block.address = range.start;
  block.size = range.size;
  block.position = std::exchange(next_position_, next_position_ + range.size);
  block.state = state;
  block.lane = &lane;
  block.heap = this;
  lane.blocks.insert(block);
  ranges_.emplace(range.start, &block);
  return block;
}

void Heap::remove_range(Block& whole) {
  TP_CHECK(whole.fills_its_range() && (whole.is_free() || whole.is_hole()), "range is in use");
  whole.lane->blocks.erase(whole);
  ranges_.erase(whole.address);
  records_.give_back(whole);
}

Block& Heap::withdraw(Block& block, Range part) {
  Block& taken = isolate(block, part);
  taken.state = taken.is_free() ? BlockState::withdrawn_free : BlockState::withdrawn_hole;
  return taken;
}

std::vector<Block*> Heap::withdraw_run(Block& first, Address end) {
  std::vector<Block*> blocks;
  for (Block* block = &first; block != nullptr && block->address < end; block = block->after) {
    blocks.push_back(
        &withdraw(*block, {block->address, std::min(block->end(), end) - block->address}));
  }
  return blocks;
}

void Heap::restore(Block& withdrawn) {
  withdrawn.is_backed() ? static_cast<void>(give_back(withdrawn)) : hollow(withdrawn);
}

void Heap::hollow(Block& withdrawn) {
  withdrawn.state = BlockState::hole;
  withdrawn.lane = &holes_;
  holes_.blocks.insert(withdrawn);
}

Block& Heap::fuse(Block& first, Address end, Stream stream, Epoch epoch) {
  while (first.end() < end) absorb_next(first);
  first.epoch = std::max(first.epoch, epoch);
  first.lane = &lane(stream);
  return give_back(first);
}

Block& Heap::isolate(Block& block, Range part) {
  TP_CHECK((block.is_free() || block.is_hole()) && block.range().contains(part),
           "the part is in use");
  SizeIndex& index = block.lane->blocks;
  index.erase(block);
  if (part.end() < block.end()) index.insert(cut(block, part.end() - block.address));
  if (part.start == block.address) return block;
  Block& middle = cut(block, part.start - block.address);
  index.insert(block);
  return middle;
}

Block& Heap::take_part(Block& block, Range part) {
  Block& taken = isolate(block, part);
  taken.state = BlockState::live;
  return taken;
}

void Heap::merge_clean_holes(Epoch passed, Bytes enough) {
  std::vector<Block*> starts = holes(enough);
  for (Block* hole : starts) {
    if (hole->epoch <= passed) hole->epoch = 0;
  }
  // Holes of different epochs stay apart, or a hole that keeps growing would never come free.
  const auto agrees = [](const Block* neighbour, const Block& hole) {
    return neighbour != nullptr && neighbour->is_hole() && neighbour->epoch == hole.epoch;
  };
  std::erase_if(starts, [&](const Block* hole) {
    return agrees(hole->before, *hole) || !agrees(hole->after, *hole);
  });
  for (Block* hole : starts) {
    holes_.blocks.erase(*hole);
    while (agrees(hole->after, *hole)) {
      holes_.blocks.erase(*hole->after);
      absorb_next(*hole);
    }
    holes_.blocks.insert(*hole);
  }
}

void Heap::join_free_neighbours(Stream stream, const std::function<bool(const Block&)>& eligible,
                                Bytes enough) {
  if (streams_with_free_blocks() < 2) return;  // One stream's neighbours have merged already.
  const auto member = [&](const Block* block) {
    return block != nullptr && block->is_free() && eligible(*block);
  };
  std::vector<Block*> starts = free_blocks(0, enough);
  std::erase_if(starts, [&](const Block* block) {
    return !member(block) || member(block->before) || !member(block->after);
  });
  for (Block* first : starts) {
    const Block* last = first;
    while (member(last->after)) last = last->after;
    const Address end = last->end();
    fuse(*withdraw_run(*first, end).front(), end, stream, 0);
  }
}

std::vector<Block*> Heap::holes(Bytes enough) const {
  std::vector<Block*> blocks;
  holes_.blocks.list(0, blocks, enough);
  return blocks;
}

std::vector<Block*> Heap::free_blocks(Bytes size, Bytes enough) const {
  std::vector<Block*> blocks;
  for (const auto& [stream, lane] : lanes_) lane.blocks.list(size, blocks, enough);
  return blocks;
}

bool Heap::has_free_blocks_besides(Stream stream) const {
  return std::ranges::any_of(lanes_, [&](const auto& entry) {
    return entry.first != stream && !entry.second.blocks.empty();
  });
}

std::size_t Heap::streams_with_free_blocks() const {
  return std::ranges::count_if(lanes_,
                               [](const auto& entry) { return !entry.second.blocks.empty(); });
}

Block* Heap::free_block_around(Range range) const {
  for (const auto& [stream, lane] : lanes_) {
    for (Block* at = lane.blocks.best_fit(range.size); at != nullptr; at = lane.blocks.after(*at)) {
      if (at->range().contains(range)) return at;
    }
  }
  return nullptr;
}

std::vector<Range> Heap::backed_stretches() const {
  std::vector<Range> stretches;
  for_each_block([&](const Block& block) {
    if (block.is_backed()) append_joined(stretches, block.range());
  });
  return stretches;
}

Block* Heap::block_at(Address address) const {
  const auto above = ranges_.upper_bound(address);
  if (above == ranges_.begin()) return nullptr;
  Block* block = std::prev(above)->second;
  while (block != nullptr && block->end() <= address) block = block->after;
  return block;
}

void Heap::check_invariants() const {
  std::size_t count = 0;
  std::vector<Block*> available;
  Address cursor{};
  for_each_block([&](Block& block) {
    ++count;
    TP_CHECK(block.heap == this, "a block belongs to another heap");
    TP_CHECK(block.size > 0 && block.size % kAlignment == 0, "a block has an odd size");
    TP_CHECK(block.before != nullptr ? block.address == cursor : block.address >= cursor,
             "blocks leave a gap or overlap");
    TP_CHECK(block.after == nullptr || block.after->before == &block, "neighbours disagree");
    TP_CHECK(!block.is_free() || !joins(block.after, block), "free neighbours were not merged");
    TP_CHECK(block.is_backed() == (block.lane != &holes_), "a block is in the wrong lane");
    if (block.is_free() || block.is_hole()) available.push_back(&block);
    cursor = block.end();
  });
  TP_CHECK(count == records_.in_use(), "a block record is lost");

  std::vector<Block*> indexed = free_blocks();
  holes_.blocks.list(0, indexed);
  std::ranges::sort(indexed, {}, &Block::address);
  TP_CHECK(indexed == available, "the index and the blocks disagree");
}

}  // namespace torch_pool
