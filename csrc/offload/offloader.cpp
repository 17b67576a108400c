#include "offload/offloader.h"

#include "base/process.h"
#include "uses/turnstile.h"

namespace torch_pool {
namespace {

thread_local bool holds_offloader = false;

}  // namespace

/// See Note [The offloader's lock]. It is false if the offloader has nothing to do for this thread.
class Offloader::Lock {
 public:
  explicit Lock(Offloader& owner) : lock_(owner.mutex_, std::defer_lock) {
    if (holds_offloader || in_forked_child()) return;
    if (!lock_.try_lock()) {
      owner.runtime_.let_others_run([&] { turnstile::stand_aside([&] { lock_.lock(); }); });
    }
    holds_offloader = true;
  }
  Lock(const Lock&) = delete;
  Lock& operator=(const Lock&) = delete;
  ~Lock() {
    if (lock_) holds_offloader = false;
  }
  explicit operator bool() const { return lock_.owns_lock(); }

 private:
  std::unique_lock<std::mutex> lock_;
};

bool Offloader::is_running() { return holds_offloader; }

// NOLINTNEXTLINE(bugprone-exception-escape): only for a fault in the pool.
Offloader::~Offloader() { forget_all(); }

void Offloader::begin(Call& call) {
  if (call.operands.empty() && call.anchor == 0) return;
  const Lock lock(*this);
  if (!lock || !is_awake_) return;
  catch_up();
  end_launches();
  operators_.begin(call, *gate_);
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
    if (is_awake_) scheduler_.look_ahead(call.stream);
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
  const Lock lock(*this);
  if (!lock || !is_awake_) return;
  catch_up();
  if (const Inventory::Entry tensor = inventory_.around(start)) operators_.expose(*tensor);
}

void Offloader::before_request(const Request& request) {
  const Lock lock(*this);
  if (!lock || !is_awake_) return;
  catch_up();
  end_launches();
  if (pool_.captures().any() || request.size > pool_.room().read().usable) return;
  scheduler_.make_room(block_size(request.size));
}

void Offloader::after_request(const Request& /*request*/, Range block) {
  const Lock lock(*this);
  if (!lock || !is_awake_) return;
  catch_up();
  operators_.note_allocation(block);
}

void Offloader::catch_up() {
  for (const Inventory::Entry& tensor : inventory_.take_freed()) operators_.note_free(*tensor);
  for (const Address address : mover_.take_freed_on_host()) {
    if (const Inventory::Entry tensor = inventory_.around(address)) operators_.note_free(*tensor);
  }
  const std::uint64_t captures = pool_.captures().count();
  if (std::exchange(captures_, captures) == captures) return;
  // A graph keeps the address of whatever its kernels use.
  for (const auto& [address, tensor] : inventory_.all()) {
    tensor->is_in_graph = true;
    operators_.note_exposed(*tensor);
  }
}

bool Offloader::shed(Bytes size, ShedFor reason, const Caller& caller) {
  const Lock lock(*this);
  if (!lock || gate_ == nullptr) return false;
  has_overflowed_ = true;
  fitting_ = 0;
  if (!is_awake_) wake();
  catch_up();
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
         scheduler_.drop_staged() || scheduler_.free_up(size, 0) > 0 || mover_.shrink_host_heap();
}

void Offloader::wake() {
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
  scheduler_.start();
  plan_.start(*gate_);
  is_awake_ = true;
  gate_.load()->raise();
}

bool Offloader::close_step(const Caller& caller) {
  bool fits = false;
  const OffloadReport ended = meter_.close_step();
  scheduler_.close_step();
  last_step_ = Instant::clock::now();
  pool_.driver().attempt([&] {
    fits = plan_.close_step(ended, caller);
    fitting_ = fits ? fitting_ + 1 : 0;
    if (fitting_ < steps_to_sleep_) return;
    steps_to_sleep_ *= 4;
    sleep(caller);
  });
  return ++steps_ >= kOffload.steps_to_settle && forecast_.is_settled() && !has_warned_;
}

void Offloader::sleep(const Caller& caller) {
  bring_all_back();
  if (inventory_.away_bytes() > 0) return;  // Only the gate can bring those back.
  is_awake_ = false;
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
  for (const auto& [address, tensor] : std::map(inventory_.all())) {
    operators_.bring_back(*tensor, false);
  }
  return surplus(before, inventory_.away_bytes());
}

void Offloader::follow_settings(const Caller& caller) {
  const Lock lock(*this);
  if (!lock) return;
  const bool is_on = pool_.settings().offload.has_value();
  if (!is_on) {
    has_overflowed_ = has_warned_ = false;
    steps_to_sleep_ = kOffload.steps_to_sleep;
  }
  if (!is_awake_ || pool_.is_capturing()) return;
  catch_up();
  end_launches();
  pool_.room().measure();
  if (is_on) return;
  scheduler_.drop_staged();
  plan_.swap_pages([&] { return pool_.demotion().promote_all(caller); });
  sleep(caller);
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
  return moved + plan_.swap_pages([&] { return pool_.unspill(caller); });
}

bool Offloader::keeps_host_memory() {
  if (!is_awake_) return false;
  const Lock lock(*this);
  if (!lock || !is_awake_) return false;
  catch_up();
  if (Instant::clock::now() < last_step_ + kOffload.keeping_host_memory) return true;
  pool_.driver().attempt([&] { mover_.shrink_host_heap(); });
  return false;
}

OffloadReport Offloader::report() {
  if (!is_awake_) return {};
  const Lock lock(*this);
  if (!lock || !is_awake_) return {};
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
  if (!lock || !has_overflowed_ || std::exchange(has_warned_, true)) return "";
  return figures.warning("GPU " + std::to_string(pool_.driver().traits().ordinal));
}

}  // namespace torch_pool
