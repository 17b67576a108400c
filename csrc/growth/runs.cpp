#include "growth/runs.h"

namespace torch_pool {
namespace {

Bytes hole_bytes(const Block& block) { return block.is_hole() ? block.size : 0; }

void keep_better(std::optional<Run>& best, const Run& run) {
  if (!best || std::pair{run.unbacked, run.first->position} <
                   std::pair{best->unbacked, best->first->position}) {
    best = run;
  }
}

/// Another stream's block that fits as it is, which spares the search for a run.
std::optional<Run> foreign_fit(const Heap& heap, Bytes size, const Reach& reach) {
  Block* best = nullptr;
  for (const auto& [stream, lane] : heap.lanes()) {
    Block* block = lane.blocks.best_fit(size);
    if (reach.can_use(block) && (best == nullptr || block->size < best->size)) best = block;
  }
  return best != nullptr ? std::optional(Run{best, 0}) : std::nullopt;
}

/// Slides a window of `size` over the usable blocks from `first` on.
void search_stretch(Block* first, Bytes size, const Reach& reach, std::optional<Run>& best) {
  const Block* last = first;
  Bytes holes = hole_bytes(*first);
  const auto extend = [&] {
    if (!reach.can_use(last->after)) return false;
    last = last->after;
    holes += hole_bytes(*last);
    return true;
  };
  for (;; first = first->after) {
    while (last->end() - first->address < size) {
      if (!extend()) return;
    }
    const Bytes unused = last->is_hole() ? last->end() - (first->address + size) : 0;
    keep_better(best, {first, holes - unused});
    if (first == last && !extend()) return;
    holes -= hole_bytes(*first);
  }
}

}  // namespace

std::optional<Run> cheapest_run(const Heap& heap, Bytes size, const Reach& reach) {
  std::optional<Run> best = foreign_fit(heap, size, reach);
  if (best) return best;

  // The stream's own free blocks are merged and too small, so a run includes one of these.
  std::vector<Block*> anchors = heap.holes(reach.enough);
  for (const auto& [stream, lane] : heap.lanes()) {
    if (stream != reach.stream && reach.foreign) lane.blocks.list(0, anchors, reach.enough);
  }
  for (Block* anchor : anchors) {
    if (!reach.can_use(anchor)) continue;
    Block* first = anchor;
    if (reach.can_use(first->before) && first->before->is_free() &&
        stream_of(*first->before) == reach.stream) {
      first = first->before;
    }
    if (!reach.can_use(first->before)) search_stretch(first, size, reach, best);
  }
  return best;
}

std::optional<Run> open_ended_run(const Heap& heap, Bytes size, Bytes margin, const Reach& reach) {
  std::optional<Run> best;
  for (Block* hole : heap.holes()) {
    if (!reach.can_back(*hole)) continue;
    Block* first = hole;
    while (first->before != nullptr && reach.can_take(*first->before)) first = first->before;
    const Bytes unbacked = surplus(size, hole->address - first->address);
    if (hole->size >= unbacked + margin) keep_better(best, {first, unbacked});
  }
  return best;
}

}  // namespace torch_pool
