#include "host/room.h"

namespace torch_pool {
namespace {

struct RoomTuning {
  /// A 128th of the room stays free, beside what is known to be stranded.
  Bytes room_per_margin = 128;
  /// One badly fragmented moment must not write off more than an eighth of the room.
  Bytes room_per_most_stranded = 8;
};
constexpr RoomTuning kRoom;

}  // namespace

Room::Reading Room::measure() {
  const Bytes device_free = driver_.free_memory();
  const ArenaLock lock = arena_.lock();
  Bytes& room = state_(lock).room;
  const Budget& budget = lock->budget();
  room = std::min(budget.limit(), surplus(lock->ledger().held() + device_free, budget.headroom()));
  for (const Space& space : lock->spaces().all()) {
    if (space.is_retained() && space.is_present()) room = surplus(room, space.free_bytes());
  }
  return read(lock);
}

Bytes Room::note_shortage(Bytes requested) {
  const Bytes wanted = measure().on_device + requested;
  const ArenaLock lock = arena_.lock();
  State& state = state_(lock);
  state.stranded = std::max(state.stranded, surplus(state.room, wanted));
  return std::max(surplus(wanted, read(lock).usable), driver_.traits().granularity);
}

Room::Reading Room::read(const ArenaLock& lock) {
  const auto [room, stranded] = state_(lock);
  const Ledger& ledger = lock->ledger();
  const DemotedPages& demoted = lock->demoted();
  const Bytes on_host = sample_spilled(lock) + demoted.bytes() - demoted.unused_bytes();
  const Bytes margin =
      (room / kRoom.room_per_margin) + std::min(stranded, room / kRoom.room_per_most_stranded);
  return {room - margin, surplus(ledger.live(), ledger.stats().paused_bytes.current + on_host),
          on_host};
}

}  // namespace torch_pool
