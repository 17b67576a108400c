#include "offload/offloader.h"

#include "base/on_exit.h"
#include "base/process.h"
#include "uses/turnstile.h"

namespace torch_pool {
namespace {

thread_local bool holds_offloader = false;

}  // namespace

/// See Note [The offloader's lock]. It is false if the offloader has nothing to do for this thread.
class Offloader::Lock {
 public:
  /// Unless it `waits`, it is false too if another thread keeps the lock.
  explicit Lock(Offloader& owner, bool waits = true) : lock_(owner.mutex_, std::defer_lock) {
    if (holds_offloader || in_forked_child()) return;
    if (!lock_.try_lock()) {
      turnstile::stand_aside(owner.runtime_, [&] { waits ? lock_.lock() : keep_trying(); });
    }
    holds_offloader = lock_.owns_lock();
  }
  Lock(const Lock&) = delete;
  Lock& operator=(const Lock&) = delete;
  ~Lock() {
    if (lock_) holds_offloader = false;
  }
  explicit operator bool() const { return lock_.owns_lock(); }

 private:
  void keep_trying() {
    const Instant end = Instant::clock::now() + kOffload.patience_for_lock;
    while (!lock_.try_lock() && Instant::clock::now() < end) std::this_thread::yield();
  }

  std::unique_lock<std::mutex> lock_;
};

bool Offloader::is_running() { return holds_offloader; }

// NOLINTNEXTLINE(bugprone-exception-escape): only for a fault in the pool.
Offloader::~Offloader() { forget_all(); }

template <typename Work>
void Offloader::if_awake(const Work& work) {
  const Lock lock(*this);
  if (!lock || !is_awake_) return;
  catch_up();
  work();
}

bool Offloader::remove_gate() {
  const Lock lock(*this);
  if (!is_awake_) gate_ = nullptr;
  return !is_awake_;
}

void Offloader::begin(Call& call) {
  if (call.operands.empty() && call.anchor == 0) return;
  if_awake([&] {
    end_launches();
    operators_.begin(call, *gate_);
  });
}

void Offloader::end(Call& call, std::span<Operand> results) {
  if (call.operands.empty() && call.anchor == 0 && results.empty()) return;
  {
    const Lock lock(*this);
    if (!lock) return;
    if (is_awake_) catch_up();
    operators_.end(call, results, *gate_);
    if (!is_awake_ || call.kind == Call::Kind::delegates || pool_.captures().any()) return;
    const bool warns = forecast_.take_step_end() && close_step({call.stream});
    if (is_awake_) {
      choose_whether_to_recompute();
      scheduler_.look_ahead(call.stream);
    }
    if (!warns) return;
  }
  if (const std::string text = take_warning(); !text.empty()) runtime_.warn(text);
}

void Offloader::abandon(Call& call) {
  if (call.operands.empty()) return;
  if (const Lock lock(*this); lock) operators_.end(call, {}, *gate_);
}

void Offloader::note_launch(const Operand& operand, Stream stream) {
  const Lock lock(*this);
  if (!lock || !is_awake_) return;
  catch_up();
  std::vector<Call>& open = launches_[std::this_thread::get_id()];
  const auto is_same = [&](const Call& each) {
    const Operand& known = each.operands.front();
    return known.tracked && !known.tracked->is_gone && known.storage == operand.storage &&
           known.tracked->address == operand.start && each.stream == stream;
  };
  if (std::ranges::any_of(open, is_same) || !inventory_.around(operand.start)) return;
  // Nothing says what else the kernel uses, or how often it reads this.
  Call& call = open.emplace_back(Call{.name = "a Triton or compiled kernel",
                                      .action = 1,
                                      .stream = stream,
                                      .operands = {operand},
                                      .all_bytes = 2 * operand.part.size,
                                      .reads_device = true});
  call.operands.front().is_written = true;
  operators_.begin(call, *gate_);
}

void Offloader::end_launches() {
  if (launches_.empty()) return;
  if (auto open = launches_.extract(std::this_thread::get_id())) {
    for (Call& call : open.mapped()) {
      if (&call != &open.mapped().front() || pool_.captures().any()) call.began.reset();
      operators_.end(call, {}, *gate_);
    }
  }
}

void Offloader::expose(Address start) {
  if_awake([&] {
    if (const Inventory::Entry tensor = inventory_.around(start)) operators_.expose(*tensor);
  });
}

void Offloader::remake(Address start) {
  if_awake([&] {
    if (const Inventory::Entry tensor = inventory_.around(start)) operators_.remake(*tensor);
  });
}

void Offloader::before_capture() {
  if_awake([&] {
    operators_.forget_dead();
    const bool recomputed = scheduler_.recomputes();
    scheduler_.set_recomputes(false);
    const OnExit go_on([&] { scheduler_.set_recomputes(recomputed); });
    for (const auto& [serial, tensor] : std::map(dropper_.dropped())) {
      if (tensor->owner != Stream{}) operators_.remake(*tensor);
    }
  });
}

void Offloader::before_request(const Request& request) {
  const auto make_way = [&] {
    if (pool_.captures().any() || request.size > pool_.room().read().usable) return;
    scheduler_.make_room(block_size(request.size));
  };
  if (is_replaying()) return make_way();
  if_awake([&] {
    end_launches();
    make_way();
  });
}

void Offloader::after_request(const Request& /*request*/, Range block) {
  if_awake([&] { operators_.note_allocation(block); });
}

void Offloader::keep_tape() {
  if (is_awake_) return;
  if (const Lock lock(*this); lock && !is_awake_ && gate_ != nullptr) wake();
}

void Offloader::catch_up() {
  // A graph that is thrown away takes its last dropped tensor with it.
  const auto& dropped = dropper_.dropped();
  if (!dropped.empty() && !dropped.rbegin()->second->holder->has_storage())
    operators_.forget_dead();
  for (const Inventory::Entry& tensor : inventory_.take_freed()) operators_.note_free(*tensor);
  for (const Address address : mover_.take_freed_on_host()) {
    if (const Inventory::Entry tensor = inventory_.around(address)) operators_.note_free(*tensor);
  }
  const std::uint64_t captures = pool_.captures().count();
  if (std::exchange(captures_, captures) == captures) return;
  // A graph keeps the address of whatever its kernels use.
  for (const auto& [address, tensor] : std::map(inventory_.all())) {
    // The mark of a guarded one gives notice by itself.
    if (tensor->chain || !tensor->dependents.empty()) continue;
    tensor->is_in_graph = true;
    operators_.note_exposed(*tensor);
  }
}

bool Offloader::shed(Bytes size, ShedFor reason, const Caller& caller) {
  if (is_replaying()) return shed_now(size, reason, caller);
  const Lock lock(*this);
  if (!lock || gate_ == nullptr) return false;
  has_overflowed_ = true;
  fitting_ = 0;
  if (!is_awake_) wake();
  means_ = pool_.means();
  choose_whether_to_recompute();
  operators_.forget_dead();
  catch_up();
  return shed_now(size, reason, caller);
}

bool Offloader::shed_now(Bytes size, ShedFor reason, const Caller& caller) {
  if (size == 0) return false;
  bool has_shed = false;
  pool_.driver().attempt([&] {
    if (reason == ShedFor::request) {
      has_shed = make_room(pool_.room().note_shortage(size), caller);
      return;
    }
    pool_.room().measure();
    has_shed = scheduler_.drop_staged();
    const Bytes freed = scheduler_.free_up(size, 0);
    const Bytes moved = freed < size ? plan_.demote_for_budget(size - freed, caller) : 0;
    has_shed = has_shed || freed + moved > 0;
  });
  return has_shed;
}

/// From the cheapest to the dearest.
bool Offloader::make_room(Bytes size, const Caller& caller) {
  return scheduler_.free_up(size) > 0 || plan_.demote_for_request(size, caller) > 0 ||
         scheduler_.drop_staged() || scheduler_.free_up(size, 0) > 0 || mover_.shrink_host_heap() ||
         (operators_.shorten_replay() && scheduler_.free_up(size, 0) > 0) || tape_.clear();
}

void Offloader::choose_whether_to_recompute() {
  const auto will_overflow = [&] {
    return forecast_.peak(forecast_.step_length()) > pool_.room().read().usable;
  };
  scheduler_.set_recomputes(means_.recompute && (fitting_ == 0 || !means_.host || will_overflow()));
}

void Offloader::wake() {
  means_ = pool_.means();
  choose_whether_to_recompute();
  pool_.report_requests(true);
  pool_.room().measure();
  captures_ = pool_.captures().count();
  FollowedBlocks& blocks = pool_.followed_blocks();
  const bool has_graphs = captures_ > 0 && blocks.any_private_pool_is_retained();
  for (const Address block : blocks.live_from(kSmallest)) {
    Tracked* tensor = inventory_.add(block);
    if (tensor == nullptr) continue;
    tensor->name = raw(block);
    tensor->is_lasting = true;
    tensor->is_in_graph = tensor->is_exposed = has_graphs;
  }
  steps_ = 0;
  last_step_ = Instant::clock::now();
  meter_.reset();
  tape_.start();
  dropper_.start();
  scheduler_.start();
  plan_.start(*gate_);
  is_awake_ = true;
  gate_.load()->raise();
}

bool Offloader::close_step(const Caller& caller) {
  bool fits = false;
  const OffloadReport ended = meter_.close_step();
  has_overflowed_ = has_overflowed_ || ended.dropped > 0;
  meter_.step().dropped = inventory_.dropped_bytes();
  scheduler_.close_step();
  dropper_.close_step();
  costs_.close_step();
  operators_.forget_dead();
  tape_.shorten();
  last_step_ = Instant::clock::now();
  pool_.driver().attempt([&] {
    fits = plan_.close_step(ended, caller);
    fitting_ = fits ? fitting_ + 1 : 0;
    if (!fits && std::exchange(has_released_, false)) steps_to_release_ *= 4;
    if (fitting_ < steps_to_release_ || means_.need_tape()) return;
    if (!std::exchange(has_released_, true)) release_host_memory(caller);
    if (fitting_ >= kOffload.releases_to_sleep * steps_to_release_) sleep(caller);
  });
  return ++steps_ >= kOffload.steps_to_settle && forecast_.is_settled() && has_overflowed_ &&
         !has_warned_;
}

void Offloader::release_host_memory(const Caller& caller) {
  bring_all_back();
  mover_.shrink_host_heap();
  pool_.demotion().release_spare_host_pages(caller);
}

void Offloader::sleep(const Caller& caller) {
  bring_all_back();
  // Only the gate can bring those back.
  if (inventory_.away_bytes() + inventory_.dropped_bytes() > 0) return;
  is_awake_ = false;
  scheduler_.set_recomputes(false);
  gate_.load()->lower();
  pool_.report_requests(false);
  forget_all();
  mover_.shrink_host_heap();
  pool_.demotion().release_spare_host_pages(caller);
}

void Offloader::forget_all() {
  for (const auto& [address, tensor] : std::map(inventory_.all())) {
    // No stream will be told of this event any more.
    if (const auto ready = tensor->ready) pool_.driver().attempt([&] { ready->host_wait(); });
    operators_.note_free(*tensor);
  }
  launches_.clear();
  scheduler_.drop_staged();
  meter_.reset();
}

Bytes Offloader::bring_all_back() {
  const Bytes before = inventory_.away_bytes();
  operators_.forget_dead();
  for (const auto& [address, tensor] : std::map(inventory_.all())) operators_.bring_back(*tensor);
  return surplus(before, inventory_.away_bytes());
}

void Offloader::follow_settings(const Caller& caller) {
  const Lock lock(*this);
  if (!lock) return;
  const bool had_host = std::exchange(means_, pool_.means()).host;
  if (!means_.any()) {
    has_overflowed_ = has_warned_ = has_released_ = false;
    steps_to_release_ = kOffload.steps_to_release;
  }
  if (pool_.is_capturing()) return;
  if (!is_awake_) {
    // A device that is not in use yet wakes at its first miss.
    if (means_.need_tape() && gate_ != nullptr && pool_.stats().held_bytes.all.current > 0) wake();
    return;
  }
  catch_up();
  end_launches();
  choose_whether_to_recompute();
  pool_.room().measure();
  if (means_.host || (means_.recompute && !had_host)) return;
  scheduler_.drop_staged();
  plan_.swap_pages([&] { return pool_.demotion().promote_all(caller); });
  means_.recompute ? release_host_memory(caller) : sleep(caller);
  if (is_awake_) return;
  forecast_ = {};
  plan_.forget_relapses();
  pool_.room().forget_shortages();
}

Bytes Offloader::unspill(const Caller& caller) {
  const Lock lock(*this);
  if (!lock || !is_awake_ || pool_.is_capturing()) return pool_.unspill(caller);
  catch_up();
  end_launches();
  scheduler_.drop_staged();
  const Bytes moved = bring_all_back();
  mover_.shrink_host_heap();
  pool_.demotion().release_spare_host_pages(caller);
  const Bytes promoted = pool_.unspill(caller);
  plan_.look_again();
  return moved + promoted;
}

bool Offloader::while_untouched(const std::function<void()>& swap, Urgency urgency) {
  // Queued work may need the other threads, so it is waited for before they are held up.
  runtime_.let_others_run(
      [&] { pool_.driver().attempt([&] { std::ignore = pool_.synchronize(); }); });
  const Lock lock(*this, urgency != Urgency::low);
  if (!holds_offloader || !turnstile::alone(runtime_, pool_, swap, urgency == Urgency::highest)) {
    return false;
  }
  if (lock && is_awake_) plan_.look_again();
  return true;
}

bool Offloader::keeps_host_memory() {
  if (!is_awake_) return false;
  const Lock lock(*this);
  if (!lock || !is_awake_) return false;
  operators_.forget_dead();
  catch_up();
  if (Instant::clock::now() < last_step_ + kOffload.keeping_host_memory) return true;
  pool_.driver().attempt([&] { mover_.shrink_host_heap(); });
  return false;
}

OffloadReport Offloader::report() {
  if (!is_awake_) return {};
  const Lock lock(*this);
  if (!lock || !is_awake_) return {};
  operators_.forget_dead();
  catch_up();
  OffloadReport report = meter_.report();
  for (const auto& [address, tensor] : inventory_.all()) {
    if (!tensor->is_lasting) continue;
    (tensor->is_rewritten && !tensor->is_trained ? report.state : report.weights) +=
        tensor->demoted;
  }
  report.other = surplus(pool_.room().read().on_host, report.weights + report.state);
  return report;
}

std::string Offloader::take_warning() {
  const OffloadReport figures = report();
  const Lock lock(*this);
  if (!lock || (!has_overflowed_ && figures.dropped == 0) || std::exchange(has_warned_, true))
    return "";
  return figures.warning("GPU " + std::to_string(pool_.driver().traits().ordinal));
}

}  // namespace torch_pool
