#include "memory/fixed_pool.h"

#include "base/process.h"

namespace torch_pool {

class FixedPool::Piece final : public Buffer {
 public:
  Piece(std::shared_ptr<FixedPool> pool, Block& block, Bytes size, Stream stream)
      : Buffer(pool->slab_->guard(), {block.address, size}, pool->slab_->kind(), stream),
        pool_(std::move(pool)),
        block_(block),
        users_{stream} {}
  ~Piece() override {
    if (!in_forked_child()) pool_->give_back(block_, users_);
  }

  void note_use(Stream stream) override {
    const std::scoped_lock lock(pool_->mutex_);
    if (std::ranges::count(users_, stream) == 0) users_.push_back(stream);
  }

 private:
  std::shared_ptr<FixedPool> pool_;
  Block& block_;
  std::vector<Stream> users_;
};

FixedPool::FixedPool(std::shared_ptr<Buffer> slab) : slab_(std::move(slab)) {
  heap_.add_segment(slab_->range(), Stream{});
}

// The slab goes back in the order of its own stream. A host slab waits for the whole device anyway.
FixedPool::~FixedPool() {
  if (in_forked_child() || slab_->kind() != MemoryKind::device) return;
  Driver& driver = slab_->driver();
  const auto order_slab = [&] {
    if (freed_.empty()) return;
    if (driver.is_lasting(slab_->stream())) {
      order_after({freed_.begin(), freed_.end()}, slab_->stream());
    } else if (std::ranges::count(freed_, slab_->stream(), &Freed::stream) < std::ssize(freed_)) {
      driver.synchronize();  // Its own stream may be gone.
    }
  };
  driver.attempt([&] { driver.insist(order_slab); });
}

std::shared_ptr<Buffer> FixedPool::allocate(Bytes size, Stream stream) {
  slab_->prepare_for(stream);
  InFlight& in_flight = slab_->guard()->in_flight();
  in_flight.collect();
  const Bytes rounded = round_up(size, kAlignment);
  std::unique_lock lock(mutex_);
  if (heap_.best_fit(rounded, Stream{}) == nullptr) {
    lock.unlock();
    in_flight.finish();  // A queued copy may be all that keeps a piece.
    lock.lock();
  }
  Block* block = heap_.best_fit(rounded, Stream{});
  if (block == nullptr) {
    const Usage usage = measure();
    throw Exhausted("This MemoryPool is out of memory. Tried to allocate " + format_size(size) +
                        "; of its " + format_size(slab_->range().size) + ", " +
                        format_size(usage.used) + " is in use, and the largest free block is " +
                        format_size(usage.largest_free) + ".",
                    size);
  }
  const std::vector<Freed> earlier = earlier_users_of({block->address, rounded});
  heap_.take(*block, rounded);
  used_ += rounded;
  lock.unlock();
  auto piece = std::make_shared<Piece>(shared_from_this(), *block, size, stream);
  order_after(earlier, stream);
  return piece;
}

std::vector<FixedPool::Freed> FixedPool::earlier_users_of(Range range) {
  while (!freed_.empty() && freed_.front().event && freed_.front().event->has_passed())
    freed_.pop_front();
  std::vector<Freed> found;
  std::ranges::copy_if(freed_, std::back_inserter(found),
                       [&](const Freed& freed) { return freed.range.overlaps(range); });
  // The next user is ordered behind these, and stands for them from then on.
  std::erase_if(freed_,
                [&](const Freed& freed) { return !freed.event && range.contains(freed.range); });
  return found;
}

void FixedPool::order_after(const std::vector<Freed>& earlier, Stream stream) const {
  Driver& driver = slab_->driver();
  for (const Freed& freed : earlier) {
    const bool on_host = slab_->kind() == MemoryKind::host;
    if (!on_host && (freed.stream == stream || driver.is_capturing(stream))) continue;
    if (!freed.event) {
      driver.synchronize();
    } else if (on_host) {
      freed.event->host_wait();
    } else {
      driver.stream_wait(stream, freed.event->handle());
    }
  }
}

void FixedPool::give_back(Block& block, const std::vector<Stream>& users) {
  Driver& driver = slab_->driver();
  const std::scoped_lock lock(mutex_);
  const auto record_users = [&] {
    for (const Stream stream : users) {
      std::shared_ptr<Event> event;
      if (driver.is_lasting(stream)) {
        event = record_unless_capturing(driver, stream);
        if (!event) continue;
      }
      // A later event on a stream stands for the earlier ones, which keeps a loop's list short.
      if (!freed_.empty() && freed_.back().stream == stream &&
          block.range().contains(freed_.back().range)) {
        freed_.pop_back();
      }
      freed_.push_back({block.range(), stream, std::move(event)});
    }
  };
  // Bytes whose users are unknown are better lost than handed out.
  if (!driver.attempt([&] { driver.insist(record_users); })) return;
  used_ -= block.size;
  heap_.give_back(block);
}

FixedPool::Usage FixedPool::usage() {
  slab_->guard()->in_flight().collect();
  const std::scoped_lock lock(mutex_);
  return measure();
}

FixedPool::Usage FixedPool::measure() const {
  const std::vector<Block*> free = heap_.free_blocks();
  return {used_, free.empty() ? 0 : free.back()->size};
}

}  // namespace torch_pool
