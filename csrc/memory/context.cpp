#include "memory/context.h"

#include "base/process.h"

namespace torch_pool {

OwnedStream::OwnedStream(std::shared_ptr<Guard> guard, StreamOptions options)
    : guard_(std::move(guard)),
      asked_for_(options),
      stream_(guard_->spare_streams().take(options)) {}

Stream OwnedStream::handle() const {
  require_own_process();
  if (destroyed_) throw UseAfterClose("this stream was destroyed");
  return stream_;
}

StreamOptions OwnedStream::options() const { return guard_->pool().driver().options_of(handle()); }

void OwnedStream::synchronize() const {
  Driver& driver = guard_->pool().driver();
  if (driver.is_capturing(handle())) throw Error("cannot wait for a stream that is being captured");
  wait_for(driver, handle());
  guard_->in_flight().collect();
}

void OwnedStream::destroy() {
  if (in_forked_child() || destroyed_.exchange(true)) return;
  guard_->spare_streams().give_back(stream_, asked_for_);
}

Context::Context(std::shared_ptr<Guard> guard, std::optional<Schedule> schedule)
    : guard_(std::move(guard)) {
  std::ignore = driver().context_handle();
  if (schedule) driver().set_schedule(*schedule);
}

const std::shared_ptr<Guard>& Context::guard() const {
  require_own_process();
  if (closed_) throw UseAfterClose("this CudaContext is closed");
  return guard_;
}

std::shared_ptr<OwnedStream> Context::create_stream(StreamOptions options) {
  const std::scoped_lock lock(mutex_);
  std::erase_if(streams_, [](const auto& stream) { return stream->is_destroyed(); });
  return streams_.emplace_back(std::make_shared<OwnedStream>(guard(), options));
}

void Context::synchronize() const {
  if (!guard()->in_flight().synchronize()) throw Error("cannot synchronize during a graph capture");
}

void Context::close() {
  if (in_forked_child()) return;
  const std::scoped_lock lock(mutex_);
  closed_ = true;
  for (const auto& stream : std::exchange(streams_, {})) stream->destroy();
}

}  // namespace torch_pool
