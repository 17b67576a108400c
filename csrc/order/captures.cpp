#include "order/captures.h"

#include <algorithm>

namespace torch_pool {

std::shared_ptr<Captures::Capture> Captures::add(Stream stream, Phase phase) {
  auto capture = std::make_shared<Capture>();
  capture->stream = stream;
  capture->stream_lasts = driver_.is_lasting(stream);
  capture->thread = std::this_thread::get_id();
  capture->phase = phase;
  const std::scoped_lock lock(mutex_);
  any_ = true;
  ++count_;
  return captures_.emplace_back(std::move(capture));
}

void Captures::confirm(const std::shared_ptr<Capture>& capture) {
  if (capture->phase == Phase::begun) return;
  const std::scoped_lock lock(mutex_);
  capture->phase = Phase::begun;
  if (std::ranges::count(captures_, capture) == 0) captures_.push_back(capture);
  any_ = true;
}

void Captures::refresh(std::optional<Stream> current) {
  if (!any_) return;
  for (const std::shared_ptr<Capture>& capture : copy_under(mutex_, captures_)) {
    if (!capture->stream_lasts && capture->stream != current) continue;
    Phase before = capture->phase;
    driver_.attempt([&] {
      if (driver_.is_capturing(capture->stream)) {
        capture->phase.compare_exchange_strong(before, Phase::begun);
      } else if (before == Phase::begun || capture->thread == std::this_thread::get_id()) {
        // Any other thread could not tell a capture that failed from one that has yet to begin.
        capture->phase.compare_exchange_strong(before, Phase::over);
      }
    });
  }
  const std::scoped_lock lock(mutex_);
  std::erase_if(captures_, [](const auto& capture) { return capture->phase == Phase::over; });
  any_ = !captures_.empty();
}

}  // namespace torch_pool
