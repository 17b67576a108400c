#include "offload/mover.h"

namespace torch_pool {

Mover::~Mover() {
  staging_.reset();
  for (const std::optional<Stream>& stream : {out_, in_}) {
    if (stream) driver_.attempt([&] { driver_.destroy_stream(*stream); });
  }
}

bool Mover::send(Tracked& tensor) {
  const Stream out = lane(out_);
  if (tensor.demoted > 0 || !follow(out, tensor, {tensor.owner})) return false;
  const std::optional<Address> to = pool_.host_heap().take(tensor.size, out);
  if (!to) return false;
  try {
    // If the program frees the block meanwhile, this reads another tensor's bytes, to no harm.
    tensor.sent_at = costs_.send(tensor.size, out,
                                 [&] { driver_.copy(out, *to, {tensor.address, tensor.size}); });
    tensor.sent = end_of(out);
  } catch (const DriverError&) {
    pool_.host_heap().put({*to, tensor.size}, {});
    throw;
  }
  tensor.host_copy = *to;
  tensor.state = Tracked::State::leaving;
  leaving_ += tensor.size;
  meter_.step().sent += tensor.size;
  return true;
}

void Mover::keep(Tracked& tensor) {
  if (tensor.state != Tracked::State::leaving) return;
  pool_.host_heap().put({tensor.host_copy, tensor.size}, {});
  tensor.sent.reset();
  tensor.state = Tracked::State::in_block;
  leaving_ -= tensor.size;
}

bool Mover::release(Tracked& tensor) {
  // The owner's stream may reuse the block at once, and others only after a fence on that stream.
  bool is_ordered = false;
  driver_.attempt([&] {
    if (!can_order(tensor.owner)) return;
    wait(tensor.owner, *tensor.sent);
    is_ordered = true;
  });
  if (!is_ordered || !tensor.holder->move_to(tensor.host_copy)) {
    keep(tensor);
    return false;
  }
  costs_.wait_until(tensor.sent_at);
  tensor.ready = std::move(tensor.sent);
  tensor.streams.assign(1, tensor.owner);
  leaving_ -= tensor.size;
  inventory_.note_move(tensor, tensor.host_copy, Tracked::State::away);
  meter_.step().released += tensor.size;
  meter_.step().activations = std::max(meter_.step().activations, inventory_.away_bytes());
  return true;
}

bool Mover::fetch(Tracked& tensor, Part part, Stream stream, bool may_spill) {
  tensor.copy.reset();
  const bool is_away = tensor.state == Tracked::State::away;
  const Stream in = lane(in_);
  if (!can_order(stream)) return false;
  const std::shared_ptr<DeviceCopy> copy = make_copy(tensor, part, stream, may_spill);
  if (!copy || !follow(in, tensor, copy->staging ? copy->staging->users() : std::vector{stream})) {
    return false;
  }
  const Range wanted{tensor.address + part.offset, part.size};
  // A copy is fastest if all of its source is in one place.
  const std::vector<Home> stretches = is_away ? std::vector{Home{wanted, Place::host}}
                                              : pool_.demotion().stretches_of(tensor.address);
  for (const Home& stretch : stretches) {
    if (!stretch.range.overlaps(wanted)) continue;
    const Range from = stretch.range.within(wanted);
    driver_.copy(in, copy->block + (from.start - wanted.start), from);
    meter_.step().fetched += stretch.place == Place::host ? from.size : 0;
  }
  copy->arrived = end_of(in);
  tensor.copy = stretches.empty() ? nullptr : copy;
  return !stretches.empty();
}

std::shared_ptr<DeviceCopy> Mover::make_copy(const Tracked& tensor, Part part, Stream stream,
                                             bool may_spill) {
  const bool is_away = tensor.state == Tracked::State::away;
  if (const auto place = staging_ && !is_away ? staging_->find(part.size) : std::nullopt) {
    staging_->add_user(stream);
    staging_->add_user(lane(in_));
    staging_->take({*place, part.size});
    return {new DeviceCopy{*place, part, stream, staging_}, [](DeviceCopy* pointer) {
              const std::unique_ptr<DeviceCopy> done(pointer);
              done->staging->put(done->block);
            }};
  }
  const std::optional<Address> block = pool_.try_allocate(part.size, stream, may_spill);
  if (!block) return nullptr;
  Bytes& total = is_away ? returning_ : staged_;
  total += part.size;
  return {new DeviceCopy{*block, part, stream, nullptr}, [this, &total](DeviceCopy* pointer) {
            const std::unique_ptr<DeviceCopy> done(pointer);
            total -= done->part.size;
            if (done->block == Address{}) return;
            if (!has(done->waiting, done->owner))
              pool_.record_stream(done->block, driver_, lane(in_));
            pool_.free(done->block);
          }};
}

void Mover::resize_staging(Bytes size, Stream stream) {
  staging_.reset();
  if (size == 0 || !can_order(stream)) return;
  if (const std::optional<Address> block = pool_.try_allocate(size, stream, false)) {
    staging_ = std::make_shared<Staging>(pool_, Range{*block, size}, stream, staged_);
  }
}

void Mover::await(DeviceCopy& copy, Stream stream) {
  if (has(copy.waiting, stream)) return;
  wait(stream, *copy.arrived);
  copy.waiting.push_back(stream);
  if (copy.staging) {
    copy.staging->add_user(stream);
  } else if (stream != copy.owner) {
    pool_.record_stream(copy.block, driver_, stream);
  }
}

void Mover::arrive(Tracked& tensor) {
  if (!tensor.copy || !can_order(tensor.owner)) return;
  await(*tensor.copy, tensor.owner);
  const Range host{tensor.host_copy, tensor.size};
  const std::shared_ptr<DeviceCopy> copy = std::move(tensor.copy);
  // The copy has waited for the work before it, and there has been none since.
  if (!tensor.holder->move_to(copy->block)) return;
  std::unique_lock lock(freed_mutex_);
  std::erase(freed_on_host_, host.start);
  lock.unlock();
  pool_.host_heap().put(host, {copy->arrived});
  tensor.ready = copy->arrived;
  tensor.streams.assign(1, tensor.owner);
  inventory_.note_move(tensor, std::exchange(copy->block, {}), Tracked::State::in_block);
}

void Mover::await(Tracked& tensor, Stream stream) {
  if (has(tensor.streams, stream)) return;
  if (tensor.ready) can_order(stream) ? wait(stream, *tensor.ready) : tensor.ready->host_wait();
  tensor.streams.push_back(stream);
  // What the program has told the pool about other streams was about the first block.
  if (tensor.has_moved) pool_.record_stream(tensor.address, driver_, stream);
}

void Mover::discard(Tracked& tensor) {
  keep(tensor);
  tensor.copy.reset();
  if (tensor.state != Tracked::State::away) return;
  Events users;
  bool is_sure = !tensor.is_exposed;
  const bool has_recorded = driver_.attempt([&] {
    if (in_) users.push_back(end_of(*in_));
    for (const Stream stream : tensor.streams) {
      is_sure = is_sure && can_order(stream);
      if (is_sure) users.push_back(end_of(stream));
    }
  });
  const Range host{tensor.host_copy, tensor.size};
  is_sure&& has_recorded ? pool_.host_heap().put(host, std::move(users)) : unsure_.push_back(host);
}

void Mover::note_replay(Tracked& tensor, Stream stream) {
  add_once(tensor.replayed_on, stream);
  if (stream != tensor.owner) pool_.record_stream(tensor.address, driver_, stream);
}

void Mover::follow_replays(Tracked& tensor, std::optional<Stream> stream) {
  for (const Stream each : tensor.replayed_on) {
    if (each == stream || !can_order(each)) continue;
    const std::shared_ptr<Event> done = end_of(each);
    stream&& can_order(*stream) ? wait(*stream, *done) : done->host_wait();
  }
  tensor.replayed_on.clear();
}

OwnedBlock Mover::in_main_pool(OwnedBlock block, Bytes size, Stream stream) {
  const auto start = from_pointer<Address>(block.get());
  if (pool_.followed_blocks().is_ordinary(start)) return block;
  const std::optional<Address> other = pool_.try_allocate(size, stream, true);
  if (!other) throw std::runtime_error("torch_pool has no room to recompute a tensor");
  OwnedBlock copy(to_pointer(*other), [this](void* it) { pool_.free(from_pointer<Address>(it)); });
  driver_.copy(stream, *other, {start, size});
  return copy;
}

void Mover::note_freed_on_host(Address address) {
  const std::scoped_lock lock(freed_mutex_);
  freed_on_host_.push_back(address);
}

std::vector<Address> Mover::take_freed_on_host() {
  const std::scoped_lock lock(freed_mutex_);
  return std::exchange(freed_on_host_, {});
}

bool Mover::shrink_host_heap() {
  HostHeap& heap = pool_.host_heap();
  const Bytes before = heap.size();
  if (before == 0 || !pool_.synchronize()) return false;
  for (const Range& range : std::exchange(unsure_, {})) heap.put(range, {});
  heap.shrink();
  return heap.size() < before;
}

Stream Mover::lane(std::optional<Stream>& stream) {
  if (!stream) stream = driver_.create_stream();
  return *stream;
}

std::shared_ptr<Event> Mover::end_of(Stream stream) {
  return std::make_shared<Event>(driver_, driver_.record_event(stream));
}

bool Mover::follow(Stream lane, const Tracked& tensor, std::vector<Stream> streams) {
  // An exposed tensor is copied only for a call that has begun, so the program's own order holds.
  for (const Stream each : tensor.streams) {
    if (!tensor.is_exposed && !has(streams, each)) streams.push_back(each);
  }
  if (!std::ranges::all_of(streams, [&](Stream each) { return can_order(each); })) return false;
  std::erase(streams, lane);
  for (const Stream each : streams) driver_.stream_wait(lane, end_of(each)->handle());
  return true;
}

void Mover::wait(Stream stream, const Event& event) {
  if (event.has_passed()) return;
  std::unique_ptr<Event> start = meter_.start(stream);
  driver_.stream_wait(stream, event.handle());
  meter_.stop(std::move(start), stream, Meter::Cost::waiting);
}

}  // namespace torch_pool
