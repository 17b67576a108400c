#include "host/host_copy.h"

#include <algorithm>

namespace torch_pool {
namespace {

bool is_unused(const std::shared_ptr<PinnedBuffer>& buffer) { return buffer.use_count() == 1; }

}  // namespace

void copy_back(StreamCalls& driver, Stream stream, std::span<const HostCopy> copies, Range range) {
  const auto end_of = [](const HostCopy& each) { return each.range.end(); };
  for (auto at = std::ranges::upper_bound(copies, range.start, {}, end_of);
       at != copies.end() && at->range.start < range.end(); ++at) {
    const Range part = at->range.within(range);
    driver.copy(stream, part.start, {at->start + (part.start - at->range.start), part.size});
  }
}

std::vector<std::vector<HostCopy>> PinnedCopies::assign(std::span<const std::vector<Range>> lists) {
  Bytes total = 0;
  for (const std::vector<Range>& list : lists) {
    for (const Range& range : list) total += range.size;
  }
  const std::vector<std::shared_ptr<PinnedBuffer>> buffers = unused_buffers_for(total);
  std::vector<std::vector<HostCopy>> assigned;
  Bytes filled = 0;
  for (const std::vector<Range>& list : lists) {
    std::vector<HostCopy>& saved = assigned.emplace_back();
    for (Range rest : list) {
      while (rest.size > 0) {
        const std::shared_ptr<PinnedBuffer>& buffer = buffers[filled / kBufferSize];
        const Bytes offset = filled % kBufferSize;
        const Bytes size = std::min(rest.size, kBufferSize - offset);
        saved.push_back({{rest.start, size}, buffer->range().start + offset, nullptr, buffer});
        rest = {rest.start + size, rest.size - size};
        filled += size;
      }
    }
  }
  return assigned;
}

std::vector<std::shared_ptr<PinnedBuffer>> PinnedCopies::unused_buffers_for(Bytes size) {
  std::vector<std::shared_ptr<PinnedBuffer>> found;
  std::ranges::copy_if(buffers_, std::back_inserter(found), is_unused);
  const Bytes missing = surplus(round_up(size, kBufferSize), found.size() * kBufferSize);
  std::vector<std::shared_ptr<PinnedBuffer>> fresh;
  // Asked anew for each, because the other ranks of a job may be pausing at the same moment.
  for (Bytes pinned = 0; pinned < missing; pinned += kBufferSize) {
    const Bytes spare = driver_->host_memory().spare();
    if (missing - pinned > spare) {
      throw PinnedBuffer::lack_of_host_memory("save", missing, spare + pinned);
    }
    fresh.push_back(std::make_shared<PinnedBuffer>(driver_, kBufferSize));
  }
  std::ranges::copy(fresh, std::back_inserter(buffers_));
  std::ranges::copy(fresh, std::back_inserter(found));
  size_ = buffers_.size() * kBufferSize;
  return found;
}

void PinnedCopies::release_unused() {
  std::erase_if(buffers_, is_unused);
  size_ = buffers_.size() * kBufferSize;
}

}  // namespace torch_pool
