#include "host/async_copier.h"

#include <bit>

#include "base/process.h"

namespace torch_pool {

AsyncCopier::~AsyncCopier() {
  for (const std::optional<Stream>& stream : streams_) {
    if (stream) driver_.attempt([&] { driver_.destroy_stream(*stream); });
  }
}

bool AsyncCopier::can_send(Address block) {
  const ArenaLock lock = arena_.lock();
  const Block* live = lock->live().find(block);
  return live != nullptr && area_of(*live).space.is_eager() && area_of(*live).space.is_present() &&
         !is_shared(*live);
}

std::shared_ptr<AsyncCopier::Copy> AsyncCopier::send(Address block, Bytes size, Stream stream) {
  const std::scoped_lock sending(mutex_);
  auto saved = std::make_shared<Copy>();
  saved->from = block;
  saved->size = size;
  if (!can_send(block) || !find_room(*saved)) return nullptr;
  const Stream out = start(Way::out, stream);
  follow_owner(out, block, stream);
  ArenaLock lock = arena_.lock();
  Block* live = lock->live().find(block);
  if (live == nullptr) return nullptr;  // Another thread has freed it.
  notes_of(*live).uses.push_back({&driver_, out});
  lock.unlock();
  // A fetch may still be reading what the pages held before.
  if (const std::optional<Stream> in = streams_[1]) follow(out, *in);
  for (const HostCopy& part : saved->parts) {
    driver_.copy(out, part.start, {block + raw(part.range.start), part.range.size});
  }
  saved->sent = end_of(out);
  return saved;
}

void AsyncCopier::await_sent(const Copy& saved, Address block, Stream stream) {
  const std::optional<Stream> out = copy_under(mutex_, streams_)[0];
  if (!out || block != saved.from) return;
  driver_.stream_wait(stream, saved.sent->handle());
  const ArenaLock lock = arena_.lock();
  Block* live = lock->live().find(block);
  if (live == nullptr || stream_of(*live) != stream || !has_uses(*live)) return;
  // Each copy of the block has left a note, so a later one that is still under way keeps its own.
  std::vector<Use>& uses = notes_of(*live).uses;
  const auto found = std::ranges::find(uses, Use{&driver_, *out});
  if (found != uses.end()) uses.erase(found);
}

std::shared_ptr<Event> AsyncCopier::fetch(const Copy& saved, Address to, Stream stream) {
  const std::scoped_lock lock(mutex_);
  const Stream in = start(Way::in, stream);
  driver_.stream_wait(in, saved.sent->handle());
  for (const HostCopy& part : saved.parts) {
    driver_.copy(in, to + raw(part.range.start), {part.start, part.range.size});
  }
  return end_of(in);
}

std::shared_ptr<Event> AsyncCopier::copy_in(Address to, Range from, Stream stream) {
  const std::scoped_lock lock(mutex_);
  const Stream in = start(Way::in, stream);
  follow_owner(in, from.start, stream);
  for (const Range& part : stretches_of(from))
    driver_.copy(in, to + (part.start - from.start), part);
  return end_of(in);
}

std::shared_ptr<Event> AsyncCopier::copy_out(Address to, Range from, Stream stream) {
  const std::scoped_lock lock(mutex_);
  const Stream out = start(Way::out, stream);
  for (const Range& part : stretches_of({to, from.size})) {
    driver_.copy(out, part.start, {from.start + (part.start - to), part.size});
  }
  return end_of(out);
}

bool AsyncCopier::was_used_within(std::chrono::seconds time) {
  const auto last = copy_under(mutex_, last_used_);
  return last && std::chrono::steady_clock::now() < *last + time;
}

Stream AsyncCopier::start(Way way, Stream after) {
  last_used_ = std::chrono::steady_clock::now();
  std::optional<Stream>& stream = streams_.at(static_cast<std::size_t>(way));
  if (!stream) stream = driver_.create_stream();
  follow(*stream, after);
  return *stream;
}

void AsyncCopier::follow(Stream waiting, Stream after) {
  driver_.stream_wait(waiting, end_of(after)->handle());
}

void AsyncCopier::follow_owner(Stream waiting, Address block, Stream followed) {
  ArenaLock lock = arena_.lock();
  const Block* live = lock->live().find(block);
  const Stream owner = live != nullptr ? stream_of(*live) : followed;
  lock.unlock();
  if (owner != followed && driver_.is_lasting(owner) && !driver_.is_capturing(owner))
    follow(waiting, owner);
}

std::shared_ptr<Event> AsyncCopier::end_of(Stream stream) {
  return std::make_shared<Event>(driver_, driver_.record_event(stream));
}

/// Copies come and go in about the same order, so they are simply packed one after another.
bool AsyncCopier::find_room(Copy& saved) {
  for (Bytes at = 0; at < saved.size; at += saved.parts.back().range.size) {
    std::shared_ptr<HostPage> page = filling_.lock();
    if (!page || filled_ == page->page->size) {
      filling_ = page = take_page(saved.size - at);
      filled_ = 0;
    }
    if (!page) return false;
    const Bytes size = std::min(saved.size - at, page->page->size - filled_);
    saved.parts.push_back({{Address{at}, size}, page->page->window + filled_});
    saved.pages.push_back(std::move(page));
    filled_ += round_up(size, kAlignment);
  }
  return true;
}

std::shared_ptr<HostPage> AsyncCopier::take_page(Bytes needed) {
  HostPage taken = cache_.take_any(HostUse::offloading);
  if (!taken.page) {
    const Bytes room = arena_.lock()->budget().room_on_host();
    // A small limit should not be used up by one page.
    const Bytes granularity = driver_.traits().granularity;
    const Bytes size = std::min(HostCache::kUsualPage, std::max(needed, room / 16));
    HostPages fresh =
        cache_.take(HostUse::offloading, round_up(std::bit_floor(size), granularity), room);
    if (fresh.empty()) return nullptr;
    taken = std::move(fresh.back());
    fresh.pop_back();
    cache_.put(std::move(fresh));
  }
  return {new HostPage(std::move(taken)), [this](HostPage* released) {
            const std::unique_ptr<HostPage> owner(released);
            if (!in_forked_child()) cache_.put(std::move(*owner));
          }};
}

std::vector<Range> AsyncCopier::stretches_of(Range range) {
  const ArenaLock lock = arena_.lock();
  const Block* block = lock->live().find(range.start);
  if (block == nullptr || !may_be_on_host(*block) || area_of(*block).is_absent()) return {range};
  std::vector<Range> stretches;
  std::optional<Place> last;
  for (Address at = range.start; at < range.end(); at = stretches.back().end()) {
    const auto [home, place] = lock->table().home_at(at);
    if (std::exchange(last, place) != place) stretches.push_back({at, 0});
    stretches.back().size += home.within(range).size;
  }
  return stretches;
}

}  // namespace torch_pool
