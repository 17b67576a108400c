#include "offload/scheduler.h"

#include <numeric>

namespace torch_pool {
namespace {

std::int64_t with_sign(Bytes size) { return static_cast<std::int64_t>(size); }

}  // namespace

void Scheduler::list(Tracked& tensor) {
  unlist(tensor);
  if (tensor.is_gone || tensor.is_exposed || tensor.calls > 0 || !tensor.holder || tensor.chain)
    return;
  const bool is_used_again = tensor.is_used_again();
  Queue* queue = nullptr;
  if (tensor.state == Tracked::State::leaving) {
    queue = &leaving_;
  } else if (tensor.copy) {
    queue = tensor.state == Tracked::State::away ? &returning_ : &staged_;
  } else if (tensor.state == Tracked::State::away) {
    queue = is_used_again ? &away_ : nullptr;
  } else if (tensor.demoted > 0) {
    queue = is_used_again && tensor.next && tensor.next->wants_copy ? &demoted_ : nullptr;
  } else if (tensor.is_movable && tensor.uses > 0) {
    queue = tensor.next ? &resident_ : &unknown_;
    if (recomputes()) dropper_.list(tensor);
  }
  if (queue == nullptr) return;
  // Those that are leaving go in the order of their copies, so that none waits for a later one.
  const Forecast::Tick order = queue == &leaving_ ? ++sends_ : tensor.due();
  listed_[&tensor] = {queue, queue->emplace(std::pair{order, tensor.serial}, &tensor).first};
}

void Scheduler::unlist(Tracked& tensor) {
  if (const auto found = listed_.extract(&tensor))
    found.mapped().first->erase(found.mapped().second);
  dropper_.unlist(tensor);
}

void Scheduler::note_dependents(std::vector<Tracked*> sources) {
  for (std::size_t next = 0; next < sources.size(); ++next) {
    Tracked& source = *sources[next];
    std::optional<Forecast::Tick> wanted;
    for (const Tracked* each : source.dependents) {
      if (each->is_used_again()) wanted = std::min(wanted.value_or(each->due()), each->due());
    }
    const bool has_changed = std::exchange(source.wanted, wanted) != wanted;
    if (has_changed && source.chain) {
      sources.insert(sources.end(), source.chain->sources.begin(), source.chain->sources.end());
    }
    if (source.state != Tracked::State::leaving || !listed_.contains(&source)) list(source);
  }
}

void Scheduler::note_staging(const Tracked& tensor, Bytes size) {
  Largest& now = largest_.front();
  now = {std::max(now.any, size), std::max(now.exposed, tensor.is_exposed ? size : 0)};
}

Bytes Scheduler::reserve(Bytes usable) const {
  const Bytes size = largest(&Largest::any);
  const Bytes wanted = std::min(kOffload.copies_at_once * size, usable / kOffload.room_per_copies);
  return std::min(std::max(size, wanted), usable / 2);
}

Bytes Scheduler::need() const {
  const Room::Reading room = pool_.room().read();
  return surplus(
      room.on_device + room.on_host + inventory_.away_bytes() + inventory_.dropped_bytes(),
      mover_.staged_bytes() + mover_.returning_bytes());
}

std::int64_t Scheduler::spare() const {
  const Room::Reading room = pool_.room().read();
  const Bytes unused_reserve = surplus(reserve(room.usable), mover_.staged_bytes());
  return with_sign(room.usable) - with_sign(room.on_device + unused_reserve);
}

void Scheduler::look_ahead(Stream stream) {
  pool_.driver().attempt([&] {
    stage_ahead(stream);
    send_ahead();
    fetch_ahead();
  });
}

void Scheduler::send_ahead() {
  if (resident_.empty() || !means_.host) return;
  const std::int64_t room = spare();
  for (int sent = 0; sent < kOffload.sends_per_event && !resident_.empty(); ++sent) {
    Tracked* tensor = resident_.rbegin()->second;
    const auto is_worth_sending = [&] {
      const Forecast::Tick ahead = surplus(tensor->due(), forecast_.now());
      return ahead >= OffloadTuning::kShortGap &&
             with_sign(rise(ahead)) > room + with_sign(mover_.leaving_bytes());
    };
    if (!is_worth_sending()) return;
    if (recomputes() && dropper_.is_of_use()) {
      // What is needed much sooner than the furthest would not be back in time.
      const Forecast::Tick soonest = std::midpoint(forecast_.now(), tensor->due());
      tensor = costs_.is_bus_busy() ? nullptr : dropper_.dearest(soonest);
      if (tensor == nullptr || !is_worth_sending()) return;
    }
    if (!send(*tensor)) return;
  }
}

/// It passes over those whose forecasts have failed.
Tracked* Scheduler::soonest(Queue& queue) {
  while (!queue.empty()) {
    Tracked& tensor = *queue.begin()->second;
    if (tensor.due() + ((tensor.due() - tensor.last) / 2) + OffloadTuning::kShortGap >=
        forecast_.now()) {
      return &tensor;
    }
    tensor.copy.reset();
    unlist(tensor);
  }
  return nullptr;
}

void Scheduler::fetch_ahead() {
  while (Tracked* tensor = soonest(away_)) {
    const Bytes rising = rise(surplus(tensor->due(), forecast_.now())) + dropper_.burst();
    if (with_sign(play() + tensor->size + rising) > spare()) return;
    unlist(*tensor);
    if (!mover_.fetch(*tensor, {0, tensor->size}, tensor->owner)) return;
    list(*tensor);
  }
}

void Scheduler::stage_ahead(Stream stream) {
  std::ignore = soonest(staged_);
  fit_staging(stream);
  while (Tracked* tensor = soonest(demoted_)) {
    const Part part = tensor->next.value_or(Forecast::Next{}).part;
    if (!mover_.can_stage(part.size + largest(&Largest::exposed))) return;
    unlist(*tensor);
    if (!Part{0, tensor->size}.contains(part) || !tensor->holder->is_marked()) continue;
    if (!mover_.fetch(*tensor, part, stream)) return;
    list(*tensor);
  }
}

void Scheduler::fit_staging(Stream stream) {
  const Bytes size = mover_.staging_size();
  if (size == 0 && largest(&Largest::any) == 0) return;
  const Bytes wanted = round_up(reserve(pool_.room().read().usable), kAlignment);
  if (size <= wanted + (wanted / 4) && wanted <= size + (size / 4)) return;
  drop_staged();
  make_room(0);
  // Until the plan has made room for it, each copy is made when it is needed.
  if (spare() < 0 || forecast_.now() < next_staging_) return;
  mover_.resize_staging(wanted, stream);
  if (mover_.staging_size() != wanted) next_staging_ = forecast_.now() + forecast_.step_length();
}

void Scheduler::make_room(Bytes size) {
  const std::int64_t missing = with_sign(size) - spare();
  if (missing > 0) free_up(static_cast<Bytes>(missing));
  const Bytes ahead = room_for_climb(size);
  if (missing <= 0 && ahead == 0) return;
  while (spare() < with_sign(size + ahead + play())) {
    const bool can_release = !leaving_.empty() && !(is_bus_behind() && dropper_.is_of_use());
    if (can_release) {
      std::ignore = release(*leaving_.begin()->second);
    } else if (drop_cheap(OffloadTuning::kShortGap) == 0) {
      return;
    }
  }
}

Bytes Scheduler::room_for_climb(Bytes size) {
  if (!recomputes() || tape_.is_backward() || resident_.empty() || !dropper_.is_of_use()) return 0;
  const Forecast::Tick events = surplus(resident_.rbegin()->second->due(), forecast_.now());
  const Bytes rising = rise(events);
  return with_sign(rising) > spare() ? std::min(forecast_.climb(events), surplus(rising, size)) : 0;
}

bool Scheduler::is_bus_behind() const {
  return leaving_.empty() || leaving_.begin()->second->sent_at > costs_.now();
}

Bytes Scheduler::free_up(Bytes size, Forecast::Tick gap) {
  Bytes freed = 0;
  while (freed < size) {
    if (const Bytes dropped = is_bus_behind() ? drop_cheap(gap) : 0; dropped > 0) {
      freed += dropped;
      continue;
    }
    if (!leaving_.empty()) {
      freed += release(*leaving_.begin()->second);
      continue;
    }
    Tracked* const tensor = furthest();
    const bool is_far = tensor != nullptr && distance(*tensor) >= gap;
    if (is_far && tensor->copy) {
      freed += drop_copy(*tensor);
    } else if (!is_far || (!send(*tensor) && listed_.contains(tensor))) {
      const Bytes dropped = drop_any(gap);
      if (dropped == 0) break;
      freed += dropped;
    }
  }
  return freed;
}

Tracked* Scheduler::furthest() const {
  Tracked* found = nullptr;
  for (const Queue* queue : {&returning_, &resident_, &unknown_}) {
    if (queue->empty()) continue;
    for (Tracked* each : {queue->begin()->second, queue->rbegin()->second}) {
      if (found == nullptr || distance(*each) > distance(*found)) found = each;
    }
  }
  return found;
}

Bytes Scheduler::drop_any(Forecast::Tick gap) {
  constexpr double kAnyPrice = std::numeric_limits<double>::infinity();
  if (const Bytes dropped = drop(kAnyPrice, gap); dropped > 0 || gap > 0) return dropped;
  std::vector<Tracked*> all;
  for (const Queue* queue : {&resident_, &unknown_}) {
    for (const auto& [order, tensor] : *queue) all.push_back(tensor);
  }
  for (Tracked* tensor : all) dropper_.rank(*tensor);
  if (const Bytes dropped = drop(kAnyPrice, gap); dropped > 0 || !recomputes()) return dropped;
  Tracked* tensor = dropper_.drop_from_nearest_sources(all, false);
  if (tensor == nullptr && !means_.host) tensor = dropper_.drop_from_nearest_sources(all, true);
  return tensor != nullptr ? note_dropped(*tensor) : 0;
}

Bytes Scheduler::drop(double highest_price, Forecast::Tick gap) {
  Tracked* const tensor = recomputes() ? dropper_.drop_cheapest(highest_price, gap) : nullptr;
  return tensor != nullptr ? note_dropped(*tensor) : 0;
}

Bytes Scheduler::note_dropped(Tracked& tensor) {
  unlist(tensor);
  note_dependents(tensor.chain->sources);
  return tensor.size;
}

/// If the host has no room, it stays listed.
bool Scheduler::send(Tracked& tensor) {
  if (!means_.host) return false;
  if (!tensor.holder->is_marked()) {
    inventory_.set_movable(tensor, false);
    unlist(tensor);
    return false;
  }
  bool is_sent = false;
  pool_.driver().attempt([&] { is_sent = mover_.send(tensor); });
  if (is_sent) list(tensor);
  return is_sent;
}

Bytes Scheduler::release(Tracked& tensor) {
  unlist(tensor);
  if (!mover_.release(tensor)) return 0;
  list(tensor);
  return tensor.size;
}

Bytes Scheduler::drop_copy(Tracked& tensor) {
  const Bytes size = std::exchange(tensor.copy, nullptr)->part.size;
  unlist(tensor);  // It is fetched when it is used.
  return size;
}

bool Scheduler::make_staging_room(Bytes size) {
  while (size <= mover_.staging_size() && !mover_.can_stage(size) && !staged_.empty()) {
    drop_copy(*staged_.rbegin()->second);
  }
  return mover_.can_stage(size);
}

bool Scheduler::drop_staged() {
  const Bytes before = mover_.staged_bytes();
  while (!staged_.empty()) drop_copy(*staged_.begin()->second);
  mover_.resize_staging(0, {});
  return mover_.staged_bytes() < before;
}

}  // namespace torch_pool
