#include "debug/debug_allocator.h"

#include "uses/turnstile.h"

namespace torch_pool {
namespace {

bool has(const std::vector<Stream>& streams, Stream stream) {
  return std::ranges::count(streams, stream) > 0;
}

Bytes zone_for(Bytes size) {
  return std::clamp(round_down(size / kDebug.tensor_per_zone, kAlignment), kDebug.least_zone,
                    kDebug.most_zone);
}

std::uint64_t pattern_for(std::uint64_t serial) {
  constexpr std::uint64_t kEachByte = 0x0101010101010101;
  return (kDebug.first_pattern + (serial % kDebug.patterns)) * kEachByte;
}

}  // namespace

/// It also keeps pages from being swapped under the work that is queued meanwhile.
class DebugAllocator::Lock {
 public:
  explicit Lock(DebugAllocator& owner) : inside_(owner.runtime_), lock_(owner.mutex_) {}

 private:
  turnstile::Inside inside_;
  std::scoped_lock<std::mutex> lock_;
};

Receipt DebugAllocator::take_block(const Request& request) {
  try {
    return pool_.allocate(request);
  } catch (const OutOfMemory&) {
    if (!quarantine_.shrink_to(0)) throw;
    return pool_.allocate(request);
  }
}

Receipt DebugAllocator::allocate(const Request& request, const Maker& maker) {
  const Stream stream = request.caller.stream;
  if (!driver_.is_lasting(stream) || request.size > driver_.traits().address_budget) {
    return take_block(request);
  }
  const Bytes zone = zone_for(request.size);
  Request padded = request;
  padded.size = block_size(request.size) + (2 * zone);
  Receipt receipt = take_block(padded);
  const Address block = receipt.block.start;
  const bool is_private = pool_.is_private(block);
  const Bytes before = is_private ? 0 : zone;
  receipt.block.start = block + before;
  try {
    const Lock lock(*this);
    Tensor made{.zones = {.block = {block, padded.size - zone + before},
                          .tensor = {block + before, request.size},
                          .pattern = pattern_for(++allocations_),
                          .notes = {maker.site}},
                .owner = stream,
                .writer = stream,
                .painted = clocks_.tick({device_, stream}),
                .capture = driver_.is_capturing(stream) ? captures_ : 0,
                .pauses = pool_.pauses(),
                .is_private = is_private,
                .is_exposed = maker.keeps_it};
    driver_.paint(stream, made.zones);
    if (!is_private && made.capture == 0)
      made.inherited = races_.inherited_by(stream, request.size);
    Tensor& tensor = tensors_[block + before] = std::move(made);
    if (maker.uses_it) {
      note_use(lock, tensor, *maker.site, stream);
      set_writer(lock, tensor, *maker.site);
    }
  } catch (const DriverError&) {
    pool_.free(block);
    throw;
  }
  return receipt;
}

std::optional<Receipt> DebugAllocator::free(Address address, const Origin* origin) {
  decltype(tensors_)::node_type node;
  {
    const Lock lock(*this);
    node = tensors_.extract(address);
    if (!node) return std::nullopt;
    driver_.attempt([&] { retire(lock, node.mapped()); });
  }
  const Tensor& tensor = node.mapped();
  const Range block = tensor.zones.block;
  if (tensor.is_exposed && !tensor.is_private) {
    quarantine_.add(block);
    const Stats stats = pool_.stats();
    return Receipt{
        {address, block.size}, stats.live_bytes.all.current, stats.held_bytes.all.current};
  }
  std::optional<Receipt> receipt = pool_.free(block.start, origin);
  if (receipt) receipt->block.start = address;
  return receipt;
}

void DebugAllocator::retire(const Lock& lock, const Tensor& tensor) {
  if (tensor.is_private && tensor.capture == 0) return;  // See Note [Debugging private pools].
  Checks checks;
  add_check(lock, checks, tensor);
  launch(checks);
  bool is_still_used = false;
  for (const TensorUse& use : tensor.uses) {
    is_still_used = is_still_used || !clocks_.comes_before(use.moment, {device_, tensor.owner});
    // A library may order an external stream by calls that are not seen.
    if (tensor.capture == 0 && use.site->kind != Site::Kind::pointer &&
        !has(tensor.recorded, use.stream) && driver_.is_lasting(use.stream)) {
      races_.leave(tensor.owner, use);
    }
  }
  // Only a pointer that was kept can still reach it. Any next owner gets poison anyway.
  if (tensor.is_exposed && !is_still_used && tensor.recorded.empty() &&
      can_touch(lock, tensor, tensor.owner)) {
    driver_.fill(tensor.owner, tensor.zones.tensor, kPoison);
  }
}

bool DebugAllocator::record_stream(Address address, StreamCalls& device, Stream stream) {
  const Lock lock(*this);
  Tensor* const tensor = around(lock, address);
  if (tensor == nullptr) return false;
  const bool is_own = &device == &driver_ && stream == tensor->owner;
  if (!is_own && !has(tensor->recorded, stream)) tensor->recorded.push_back(stream);
  return pool_.record_stream(tensor->zones.block.start, device, stream);
}

void DebugAllocator::forget(Address address) {
  const Lock lock(*this);
  tensors_.erase(address);
}

void DebugAllocator::before_capture(Stream stream) {
  const Lock lock(*this);
  if (driver_.is_capturing(stream)) return;
  ++captures_;
  capture_origin_ = stream;
}

void DebugAllocator::begin(const Site& site, Stream stream, std::span<const Operand> operands) {
  const Lock lock(*this);
  Checks checks;
  // Other kinds of site come before their kernel, once for each of its tensors.
  if (site.kind == Site::Kind::own_operator || site.kind == Site::Kind::foreign_call) {
    add_latest(lock, checks);
  }
  for (const auto& [address, is_written] : operands) {
    Tensor* const tensor = around(lock, address);
    if (tensor == nullptr) continue;
    note_use(lock, *tensor, site, stream);
    if (!is_written) continue;
    if (can_touch(lock, *tensor, stream)) tensor->writer = stream;
    const Site* const earlier = site_in(tensor->zones, kWrittenAt);
    if (earlier != nullptr && earlier != &site) add_check(lock, checks, *tensor);
    set_writer(lock, *tensor, site);
  }
  launch(checks);
}

void DebugAllocator::end(const Site& site, Stream stream, std::span<const Operand> operands) {
  const Lock lock(*this);
  for (const Operand& operand : operands) {
    Tensor* const tensor = around(lock, operand.address);
    if (tensor == nullptr) continue;
    share_with(lock, *tensor, stream);
    // A launch inside the call knows its own line better.
    const Site* const inner = site_in(tensor->zones, kWrittenAt);
    set_writer(lock, *tensor,
               inner != nullptr && inner->kind == Site::Kind::launch ? *inner : site);
  }
  Checks checks;
  add_latest(lock, checks);
  launch(checks);
}

void DebugAllocator::check_all() {
  const Lock lock(*this);
  Checks checks;
  for (const auto& [start, tensor] : tensors_) {
    if (!tensor.is_private || tensor.capture != 0) add_check(lock, checks, tensor);
  }
  add_latest(lock, checks);
  launch(checks);
}

std::optional<std::string> DebugAllocator::take_report() {
  if (const std::optional<Damage> damage = driver_.take_damage()) return describe(*damage);
  const std::scoped_lock lock(mutex_);
  const std::optional<Race> race = std::exchange(race_, std::nullopt);
  return race ? std::optional(describe(*race)) : std::nullopt;
}

DebugAllocator::Tensor* DebugAllocator::around(const Lock& /*lock*/, Address address) {
  const auto above = tensors_.upper_bound(address);
  if (above == tensors_.begin()) return nullptr;
  Tensor& tensor = std::prev(above)->second;
  return address < tensor.zones.tensor.end() ? &tensor : nullptr;
}

void DebugAllocator::note_use(const Lock& lock, Tensor& tensor, const Site& site, Stream stream) {
  if (tensor.capture == 0 && driver_.is_capturing(stream)) {
    // Nothing runs yet, and the graph keeps the address.
    tensor.is_exposed = true;
    tensor.inherited.clear();
    return;
  }
  share_with(lock, tensor, stream);
  const TensorUse use{stream, clocks_.tick({device_, stream}), &site, tensor.zones.tensor.size,
                      site_in(tensor.zones, kAllocatedAt)};
  Races::keep_latest(tensor.uses, use);
  if (tensor.inherited.empty() || site.kind == Site::Kind::pointer) return;
  const Races::Uses inherited = std::exchange(tensor.inherited, {});
  if (!race_ && driver_.is_lasting(stream)) race_ = races_.judge(tensor.owner, inherited, use);
}

// The program knows nothing of the painting and the checks, so its own waits need not cover them.
void DebugAllocator::share_with(const Lock& /*lock*/, Tensor& tensor, Stream stream) {
  if (stream == tensor.owner || has(tensor.others, stream)) return;
  const bool is_capturing = driver_.is_capturing(stream);
  if (tensor.capture != (is_capturing ? captures_ : 0)) return;
  if (!clocks_.comes_before(tensor.painted, {device_, stream}) &&
      driver_.is_capturing(tensor.owner) == is_capturing) {
    driver_.stream_wait(stream, Event(driver_, driver_.record_event(tensor.owner)).handle());
  }
  tensor.others.push_back(stream);
  if (!tensor.is_private && driver_.is_lasting(stream)) {
    pool_.record_stream(tensor.zones.block.start, driver_, stream);
  }
}

void DebugAllocator::set_writer(const Lock& /*lock*/, Tensor& tensor, const Site& site) {
  tensor.zones.notes[kWrittenAt] = &site;
  if (site.kind == Site::Kind::own_operator) return;
  if (site.kind == Site::Kind::pointer) tensor.zones.notes[kTakenAt] = &site;
  tensor.is_exposed = tensor.is_exposed || site.kind != Site::Kind::launch;
  if (!std::exchange(tensor.is_latest, true)) latest_.push_back(tensor.zones.tensor.start);
}

/// Whether work that is queued on `stream` now would find the tensor's zones as they were painted.
bool DebugAllocator::can_touch(const Lock& /*lock*/, const Tensor& tensor, Stream stream) {
  // A pause may have taken its memory, or lost its bytes.
  if (tensor.pauses != pool_.pauses() || !driver_.is_lasting(stream)) return false;
  if (tensor.is_private && stream != tensor.owner) return false;
  if (!driver_.is_capturing(stream)) return tensor.capture == 0;
  // Work on any other stream of a capture might come after that has been joined, and ruin it.
  return tensor.is_private && tensor.capture == captures_ && stream == capture_origin_;
}

void DebugAllocator::add_check(const Lock& lock, Checks& checks, const Tensor& tensor) {
  if (can_touch(lock, tensor, tensor.writer)) checks[tensor.writer].push_back(tensor.zones);
}

void DebugAllocator::add_latest(const Lock& lock, Checks& checks) {
  for (const Address start : std::exchange(latest_, {})) {
    Tensor* const tensor = around(lock, start);
    if (tensor != nullptr && std::exchange(tensor->is_latest, false))
      add_check(lock, checks, *tensor);
  }
}

void DebugAllocator::launch(Checks& checks) {
  for (auto& [stream, all] : checks) {
    // Two checks of one tensor at once would each report its damage.
    const auto start_of = [](const RedZones& zones) { return zones.tensor.start; };
    std::ranges::stable_sort(all, {}, start_of);
    all.erase(std::ranges::unique(all, {}, start_of).begin(), all.end());
    driver_.check_zones(stream, all);
  }
}

}  // namespace torch_pool
