#include "memory/buffer.h"

#include "arena/thread_state.h"
#include "driver/pinned_buffer.h"

namespace torch_pool {
namespace {

class PooledBuffer final : public Buffer {
 public:
  using Buffer::Buffer;
  // NOLINTNEXTLINE(bugprone-exception-escape): only for a fault in the pool.
  ~PooledBuffer() override {
    if (!in_forked_child()) guard()->pool().free(range().start);
  }

  void note_use(Stream stream) override {
    guard()->pool().record_stream(range().start, driver(), stream);
  }
};

/// Nobody says which streams use it, so its memory outlives all the work that is queued.
class DriverBuffer final : public Buffer {
 public:
  DriverBuffer(const std::shared_ptr<Guard>& guard, Range range, MemoryKind kind, Stream stream,
               std::shared_ptr<void> memory)
      : Buffer(guard, range, kind, stream), memory_(std::move(memory)) {}
  ~DriverBuffer() override {
    if (!in_forked_child()) guard()->in_flight().hold_for_device(std::move(memory_));
  }

 private:
  std::shared_ptr<void> memory_;
};

}  // namespace

void Buffer::prepare_for(Stream stream) {
  require_own_process();
  if (kind_ != MemoryKind::device) return;
  guard_->pool().require_present(range_.start);
  std::unique_lock lock(mutex_);
  if (stream == stream_ || std::ranges::count(prepared_, stream) > 0) return;
  // A capture begins on an idle device, and may not wait for anything outside itself.
  if (driver().is_capturing(stream)) return;
  if (driver().is_lasting(stream_)) {
    const std::shared_ptr<Event> event = record_unless_capturing(driver(), stream_);
    if (!event) return;
    driver().stream_wait(stream, event->handle());
  } else {
    lock.unlock();
    driver().synchronize();  // Its own stream may be gone.
    lock.lock();
  }
  prepared_.push_back(stream);
}

std::shared_ptr<Buffer> allocate_device(const std::shared_ptr<Guard>& guard, Bytes size,
                                        Stream stream, std::shared_ptr<void> companion) {
  require_own_process();
  guard->in_flight().collect();
  const Request request{size, {stream}, Backing::paged, this_thread.region};
  return std::make_shared<PooledBuffer>(guard,
                                        Range{guard->pool().allocate(request).block.start, size},
                                        MemoryKind::device, stream, std::move(companion));
}

std::shared_ptr<Buffer> allocate_pinned(const std::shared_ptr<Guard>& guard, Bytes size,
                                        PinOptions options, Stream stream) {
  require_own_process();
  const std::shared_ptr<Driver>& driver = guard->pool().shared_driver();
  if (const Bytes spare = driver->host_memory().spare(); size > spare) {
    throw PinnedBuffer::lack_of_host_memory("pin", size, spare);
  }
  auto memory = std::make_shared<PinnedBuffer>(driver, round_up(size, 4 * kKiB), options);
  return std::make_shared<DriverBuffer>(guard, Range{memory->range().start, size}, MemoryKind::host,
                                        stream, memory);
}

std::shared_ptr<Buffer> allocate_unified(const std::shared_ptr<Guard>& guard, Bytes size,
                                         Stream stream) {
  require_own_process();
  const std::shared_ptr<Driver>& driver = guard->pool().shared_driver();
  // The driver would grant more than the device has, and then crawl or hang.
  const Account account = guard->pool().account();
  const Bytes room = std::min(account.device_free, surplus(account.limit, account.held));
  const auto start = size <= room ? driver->allocate_unified(size) : std::nullopt;
  if (!start) {
    throw Exhausted("CUDA out of memory. Tried to allocate " + format_size(size) +
                        " of unified memory, and " + format_size(room) +
                        " is free on the device and under the budget.",
                    size);
  }
  std::shared_ptr<void> memory(to_pointer(*start), [driver](void* pointer) {
    if (!in_forked_child())
      driver->attempt([&] { driver->free_segment(from_pointer<Address>(pointer)); });
  });
  return std::make_shared<DriverBuffer>(guard, Range{*start, size}, MemoryKind::unified, stream,
                                        std::move(memory));
}

}  // namespace torch_pool
