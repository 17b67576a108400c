#include "share/imports.h"

#include "base/process.h"

namespace torch_pool {

std::shared_ptr<void> Imports::open(Pool& pool, const std::string& handle) {
  try {
    const ShareHandle decoded = ShareHandle::decode(handle);
    return decoded.pages.empty() ? open_segment({&pool, decoded.location})
                                 : open_pages(pool, decoded);
  } catch (const Channel::HungUp&) {
    throw Error(
        "cannot open a shared CUDA tensor: the sending process has exited; it must outlive the"
        " receiver's use of the tensor");
  } catch (const Error& error) {
    throw Error(std::string("cannot open a shared CUDA tensor: ") + error.what());
  }
}

void Imports::stop() {
  if (in_forked_child()) return;
  for (const auto& [key, sender] : copy_under(mutex_, senders_)) sender->stop();
}

std::shared_ptr<void> Imports::open_pages(Pool& pool, const ShareHandle& handle) {
  const std::shared_ptr<Sender> sender = sender_at({&pool, handle.location});
  const Mirror::View view = sender->open(handle);
  return {to_pointer(Mirror::start_of(view)), [sender, view, serial = handle.serial](void*) {
            if (!in_forked_child()) sender->close(view, serial);
          }};
}

std::shared_ptr<Sender> Imports::sender_at(const Key& key) {
  std::unique_lock lock(mutex_);
  for (auto [at, end] = senders_.equal_range(key); at != end; ++at) {
    if (!at->second->has_hung_up()) return at->second;
  }
  lock.unlock();
  forget_finished_senders();
  auto sender = std::make_shared<Sender>(*key.first, runtime_, key.second);
  const std::scoped_lock relocked(mutex_);
  return senders_.emplace(key, std::move(sender))->second;
}

void Imports::forget_finished_senders() {
  for (const auto& [key, sender] : copy_under(mutex_, senders_)) {
    if (!sender->has_hung_up() || !sender->tidy() || !sender->is_empty()) continue;
    const std::scoped_lock lock(mutex_);
    std::erase_if(senders_, [&](const auto& entry) { return entry.second == sender; });
  }
}

std::shared_ptr<void> Imports::open_segment(const Key& key) {
  std::unique_lock lock(mutex_);
  const auto found = segments_.find(key);
  if (auto known = found != segments_.end() ? found->second.lock() : nullptr) return known;
  lock.unlock();
  const Address start = key.first->driver().import_segment(key.second);
  std::shared_ptr<void> pointer(to_pointer(start), [this, key, start](void*) {
    if (!in_forked_child()) close_segment(key, start);
  });
  const std::scoped_lock relocked(mutex_);
  segments_[key] = pointer;
  return pointer;
}

void Imports::close_segment(const Key& key, Address start) {
  std::unique_lock lock(mutex_);
  if (const auto found = segments_.find(key); found != segments_.end() && found->second.expired()) {
    segments_.erase(found);
  }
  std::vector<Segment> closing = std::exchange(unclosed_, {});
  lock.unlock();
  closing.push_back({key.first, start});
  std::erase_if(closing, [](const Segment& segment) {
    bool is_idle = false;
    Driver& driver = segment.pool->driver();
    return driver.attempt([&] {
      is_idle = segment.pool->synchronize();
      if (is_idle) driver.close_segment(segment.start);
    }) && is_idle;
  });
  lock.lock();
  std::ranges::copy(closing, std::back_inserter(unclosed_));
}

}  // namespace torch_pool
