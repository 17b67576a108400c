#include "guard/reservations.h"

namespace torch_pool {

Reservations::Id Reservations::make(Bytes size, Seconds timeout, Stream stream) {
  for (const Patience patience(host_, timeout);;) {
    try {
      pool_.reserve(size, {stream});
      break;
    } catch (const OutOfMemory& error) {
      if (!error.shortage().could_ever_fit() || !patience.wait()) throw;
    }
  }
  const std::scoped_lock lock(mutex_);
  return sizes_.emplace(Id{++made_}, size).first->first;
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
  attempt([&] { pool_.trim({stream}); });
}

}  // namespace torch_pool
