#include "guard/reservations.h"

namespace torch_pool {

Reservations::Id Reservations::make(Bytes size, Seconds timeout, Stream stream) {
  const Id id{++made_};
  grow(id, size, timeout, stream);
  return id;
}

void Reservations::grow(Id id, Bytes size, Seconds timeout, Stream stream) {
  for (Deadline deadline(runtime_, timeout);;) {
    try {
      pool_.reserve(size, {stream});
      break;
    } catch (const OutOfMemory& error) {
      if (!error.shortage().could_ever_fit() || !deadline.wait()) throw;
    }
  }
  const std::scoped_lock lock(mutex_);
  sizes_[id] += size;
}

void Reservations::shrink(Id id, Bytes size, Stream stream,
                          const std::function<void(Bytes)>& lower) {
  std::unique_lock lock(mutex_);
  size = std::min(size, sizes_[id]);
  sizes_[id] -= size;
  lock.unlock();
  try {
    lower(size);
  } catch (...) {
    lock.lock();
    sizes_[id] += size;
    throw;
  }
  if (size > 0) trim(stream);
}

Bytes Reservations::size_of(Id id) {
  const std::scoped_lock lock(mutex_);
  const auto found = sizes_.find(id);
  return found == sizes_.end() ? 0 : found->second;
}

void Reservations::release(std::optional<Id> id, Stream stream) {
  Bytes total = 0;
  {
    const std::scoped_lock lock(mutex_);
    std::erase_if(sizes_, [&](const auto& entry) {
      const bool chosen = entry.first == id.value_or(entry.first);
      total += chosen ? entry.second : 0;
      return chosen;
    });
  }
  if (total == 0) return;
  pool_.unreserve(total);
  trim(stream);
}

void Reservations::trim(Stream stream) {
  pool_.driver().attempt([&] { pool_.trim({stream}); });
}

}  // namespace torch_pool
