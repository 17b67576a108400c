#include "sim/sim_driver.h"

#include <algorithm>
#include <array>

#include "base/shared_folder.h"
#include "base/spin_lock.h"

namespace torch_pool {
namespace {

[[noreturn]] void unsupported(const std::string& what) {
  throw DriverError("the simulated device does not support " + what,
                    DriverError::Cause::unsupported);
}

}  // namespace

SimDriver::SimDriver(const DeviceTraits& traits, std::shared_ptr<SimMachine> machine)
    : traits_(traits), machine_(std::move(machine)), memory_(traits) {}

void SimDriver::set_lagging(bool lagging) {
  const Lock lock(machine_->mutex);
  lagging_ = lagging;
  if (!lagging) finish_all_work();
}

void SimDriver::advance(Stream stream, std::uint64_t tasks) {
  const Lock lock(machine_->mutex);
  machine_->streams.run({traits_.ordinal, stream}, tasks);
}

void SimDriver::launch(Stream stream, Range range, std::uint64_t owner, Kernel kernel,
                       std::optional<int> device) {
  const Lock lock(machine_->mutex);
  const QueueId queue{device.value_or(traits_.ordinal), stream};
  Task task{range, memory_.translate(range, queue.first), owner, {}};
  if (kernel) task.body = [this, kernel = std::move(kernel)] { kernel(memory_); };
  submit(queue, std::move(task));
}

void SimDriver::submit(QueueId queue, Task task) {
  machine_->streams.submit(queue, std::move(task));
  if (!lagging_) machine_->streams.run_until(machine_->streams.moment(queue));
}

void SimDriver::begin_capture(Stream stream) {
  const Lock lock(machine_->mutex);
  if (capturing_.empty()) capture_spoiled_ = false;
  capturing_.insert(stream);
}

bool SimDriver::end_capture(Stream stream) {
  const Lock lock(machine_->mutex);
  return capturing_.erase(stream) == 1 && !capture_spoiled_;
}

void SimDriver::share_with_other_processes(const std::string& uuid) {
  const Lock lock(machine_->mutex);
  uuid_ = uuid;
  tenancy_ = std::make_unique<SimTenancy>(shared_folder() / (uuid + ".device"));
}

bool SimDriver::set_neighbour(Bytes size) {
  const Lock lock(machine_->mutex);
  if (size > neighbour_ + available()) return false;
  neighbour_ = size;
  return true;
}

Bytes SimDriver::neighbour() const {
  const Lock lock(machine_->mutex);
  return neighbour_;
}

void SimDriver::set_host_capacity(Bytes size) {
  const Lock lock(machine_->mutex);
  host_capacity_ = size;
}

void SimDriver::set_unreported(Bytes size) {
  const Lock lock(machine_->mutex);
  unreported_ = size;
}

void SimDriver::set_onlooker(Onlooker onlooker) {
  const Lock lock(machine_->mutex);
  onlooker_ = std::move(onlooker);
}

void SimDriver::set_saboteur(Saboteur saboteur) {
  const Lock lock(machine_->mutex);
  saboteur_ = std::move(saboteur);
}

Bytes SimDriver::used() const {
  const Lock lock(machine_->mutex);
  return memory_.used();
}

Bytes SimDriver::used_on_host() const {
  const Lock lock(machine_->mutex);
  return memory_.used_on_host();
}

std::size_t SimDriver::resources() const {
  const Lock lock(machine_->mutex);
  return memory_.resources() + events_;
}

Bytes SimDriver::free_memory() {
  const Lock lock = enter("free_memory");
  return surplus(available(), unreported_);
}

HostMemory SimDriver::host_memory() {
  const Lock lock = announce("host_memory");
  return {available_on_host(), host_capacity_};
}

std::optional<Address> SimDriver::reserve_addresses(Bytes size) {
  const Lock lock = enter("reserve_addresses");
  require_virtual_memory();
  return memory_.reserve(size);
}

void SimDriver::free_addresses(Range range) {
  const Lock lock = enter("free_addresses");
  memory_.unreserve(range);
}

std::optional<PageHandle> SimDriver::create_page(Bytes size) {
  const Lock lock = enter("create_page");
  require_virtual_memory();
  return take_page(size);
}

std::optional<PageHandle> SimDriver::create_host_page(Bytes size) {
  const Lock lock = enter("create_host_page");
  require_virtual_memory();
  if (size > available_on_host()) return std::nullopt;
  return memory_.create(size, Place::host);
}

void SimDriver::release_page(PageHandle page) {
  const Lock lock = enter("release_page");
  return_page(page);
}

void SimDriver::map(Range range, PageHandle page) {
  const Lock lock = enter("map");
  memory_.map(range, page);
}

void SimDriver::grant_access(Range range, std::span<const int> devices) {
  const Lock lock = enter("grant_access");
  memory_.grant_access(range, devices);
}

void SimDriver::unmap(Range range) {
  const Lock lock = enter("unmap");
  TP_CHECK(!machine_->streams.will_touch(range), "unmapped an address that queued work uses");
  memory_.unmap(range);
}

Descriptor SimDriver::export_page(PageHandle page) {
  const Lock lock = enter("export_page");
  if (!traits_.can_export_pages) unsupported("exporting pages");
  return memory_.export_page(page);
}

PageHandle SimDriver::import_page(const Descriptor& descriptor, Bytes size) {
  const Lock lock = enter("import_page");
  return memory_.import_page(descriptor, size);
}

std::optional<Address> SimDriver::allocate_segment(Bytes size) {
  const Lock lock = enter("allocate_segment");
  size = round_up(size, traits_.granularity);
  const std::optional<PageHandle> page = take_page(size);
  if (!page) return std::nullopt;
  const std::optional<Address> start = memory_.reserve(size);
  if (!start) {
    return_page(*page);
    return std::nullopt;
  }
  memory_.map({*start, size}, *page);
  memory_.grant_access({*start, size}, std::array{traits_.ordinal});
  segments_.emplace(*start, std::pair{size, *page});
  return start;
}

void SimDriver::free_segment(Address segment) {
  const Lock lock = enter("free_segment");
  const auto found = segments_.find(segment);
  if (found == segments_.end()) throw DriverError("the simulated device refused: not a segment");
  finish_all_work();
  const auto [size, page] = found->second;
  memory_.unmap({segment, size});
  return_page(page);
  memory_.unreserve({segment, size});
  segments_.erase(found);
}

std::string SimDriver::export_segment(Address /*segment*/) { unsupported("sharing segments"); }
Address SimDriver::import_segment(const std::string& /*token*/) { unsupported("sharing segments"); }
void SimDriver::close_segment(Address /*imported*/) { unsupported("sharing segments"); }

std::optional<Address> SimDriver::allocate_pinned(Bytes size, PinOptions /*options*/) {
  const Lock lock = enter("allocate_pinned");
  return size <= available_on_host() ? memory_.pin(size) : std::nullopt;
}

void SimDriver::free_pinned(Range range) {
  const Lock lock = announce("free_pinned");
  finish_all_work();
  memory_.unpin(range);
}

bool SimDriver::is_pinned(Address address) {
  const Lock lock = enter("is_pinned");
  return memory_.is_pinned(address);
}

EventHandle SimDriver::record_event(Stream stream) {
  const Lock lock = enter("record_event");
  if (joins_a_capture(stream)) {
    capture_spoiled_ = true;
    throw DriverError("the simulated device refused: the default stream would join a capture");
  }
  const Clock moment = machine_->streams.moment(queue_of(stream));
  const EventHandle event{machine_->next_handle++};
  machine_->events[event] = capturing_.contains(stream) ? std::nullopt : std::optional(moment);
  ++events_;
  return event;
}

// NOLINTNEXTLINE(bugprone-exception-escape): only for a fault in the pool.
void SimDriver::drop_event(EventHandle event) noexcept {
  const Lock lock = announce("drop_event");
  events_ -= machine_->events.erase(event);
}

bool SimDriver::has_passed(EventHandle event) {
  const Lock lock = enter("has_passed");
  return machine_->streams.has_passed(moment_of(event));
}

void SimDriver::stream_wait(Stream stream, EventHandle event) {
  const Lock lock = enter("stream_wait");
  capture_spoiled_ |= capturing_.contains(stream) || joins_a_capture(stream);
  machine_->streams.wait(queue_of(stream), moment_of(event));
}

void SimDriver::host_wait(EventHandle event) {
  const Lock lock = enter("host_wait");
  machine_->streams.run_until(moment_of(event));
}

void SimDriver::synchronize() {
  const Lock lock = enter("synchronize");
  finish_all_work();
}

std::vector<Stream> SimDriver::lasting_streams() {
  const Lock lock = announce("lasting_streams");
  std::vector<Stream> streams = machine_->streams.streams_of(traits_.ordinal);
  if (std::ranges::count(streams, Stream{}) == 0) streams.push_back(Stream{});
  std::erase_if(streams, [&](Stream s) { return external_.contains(s) || destroyed_.contains(s); });
  return streams;
}

bool SimDriver::is_lasting(Stream stream) {
  const Lock lock = announce("is_lasting");
  return !external_.contains(stream);
}

Stream SimDriver::create_stream(StreamOptions options) {
  constexpr int kHighestPriority = -5;
  constexpr std::uintptr_t kFirstStream = 1U << 16U;  // Above the numbers that tests make up.
  const Lock lock = enter("create_stream");
  options.priority = std::clamp(options.priority, kHighestPriority, 0);
  const Stream stream{kFirstStream + machine_->next_handle++};
  stream_options_.emplace(stream, options);
  return stream;
}

Stream SimDriver::create_external_stream(StreamOptions options) {
  const Stream stream = create_stream(options);
  const Lock lock(machine_->mutex);
  external_.insert(stream);
  return stream;
}

StreamOptions SimDriver::options_of(Stream stream) {
  const Lock lock = enter("options_of");
  return stream_options_.at(stream);
}

void SimDriver::destroy_stream(Stream stream) {
  const Lock lock = enter("destroy_stream");
  capturing_.erase(stream);
  stream_options_.erase(stream);
  destroyed_.insert(stream);
}

bool SimDriver::is_idle(Stream stream) {
  const Lock lock = enter("is_idle");
  capture_spoiled_ |= capturing_.contains(stream);
  return machine_->streams.has_passed(machine_->streams.moment(queue_of(stream)));
}

bool SimDriver::is_capturing(Stream stream) {
  const Lock lock = enter("is_capturing");
  return capturing_.contains(queue_of(stream).second) || joins_a_capture(stream);
}

void SimDriver::fill(Stream stream, Range range, std::uint8_t value) {
  launch(stream, range, 0, [=](const SimMemory& memory) {
    const std::vector<std::uint8_t> chunk(std::min(range.size, kMiB), value);
    for (Bytes done = 0; done < range.size; done += chunk.size()) {
      memory.store(range.start + done, {chunk.data(), std::min(chunk.size(), range.size - done)});
    }
  });
}

void SimDriver::copy(Stream stream, Address to, Range from) {
  const Lock lock = enter("copy");
  const Range touched = memory_.is_reserved(from.start) ? from : Range{to, from.size};
  submit(queue_of(stream), {touched, {}, 0, [=, this] { memory_.copy(to, from); }});
}

std::vector<Fingerprint> SimDriver::fingerprints(Stream stream, std::span<const Range> ranges) {
  const auto prints = std::make_shared<std::vector<Fingerprint>>();
  for (const Lock lock = enter("fingerprints"); const Range range : ranges) {
    const auto hash = [=, this] { prints->push_back({memory_.hash(range), range.size}); };
    submit(queue_of(stream), {range, {}, 0, hash});
  }
  wait_for(*this, stream);
  return *prints;
}

SimDriver::Lock SimDriver::announce(std::string_view call) {
  TP_CHECK(!SpinLock::any_held_by_this_thread(), "called the driver under a lock");
  Lock lock(machine_->mutex);
  if (const Onlooker onlooker = onlooker_) {
    lock.unlock();
    onlooker(call);
    lock.lock();
  }
  return lock;
}

SimDriver::Lock SimDriver::enter(std::string_view call) {
  Lock lock = announce(call);
  if (saboteur_) saboteur_(call);
  return lock;
}

Bytes SimDriver::available() const {
  const Bytes others = tenancy_ ? tenancy_->used_by_others() : 0;
  return surplus(traits_.capacity, memory_.used() + neighbour_ + others);
}

std::optional<PageHandle> SimDriver::take_page(Bytes size) {
  if (size > available()) return std::nullopt;
  const PageHandle page = memory_.create(size);
  if (!tenancy_) return page;
  // Saying so first and looking afterwards keeps two processes from taking the same bytes.
  tenancy_->set_used(memory_.used());
  if (memory_.used() + neighbour_ + tenancy_->used_by_others() <= traits_.capacity) return page;
  return_page(page);
  return std::nullopt;
}

void SimDriver::return_page(PageHandle page) {
  memory_.release(page);
  if (tenancy_) tenancy_->set_used(memory_.used());
}

Bytes SimDriver::available_on_host() const {
  return surplus(host_capacity_, memory_.used_on_host());
}

const Clock& SimDriver::moment_of(EventHandle event) const {
  const std::optional<Clock>& moment = machine_->events.at(event);
  if (!moment) fail_check(__FILE__, __LINE__, "used an event that was recorded in a capture");
  return *moment;
}

QueueId SimDriver::queue_of(Stream stream) const {
  TP_CHECK(!destroyed_.contains(stream), "used a stream that was destroyed");
  return {traits_.ordinal, stream};
}

/// The default stream is ordered with every blocking stream, so it must not run while one captures.
bool SimDriver::joins_a_capture(Stream stream) const {
  return stream == Stream{} && std::ranges::any_of(stream_options_, [&](const auto& entry) {
           return !entry.second.non_blocking && capturing_.contains(entry.first);
         });
}

void SimDriver::require_virtual_memory() const {
  if (!traits_.has_virtual_memory) unsupported("virtual memory management");
}

void SimDriver::finish_all_work() {
  machine_->streams.run_until(machine_->streams.moment(traits_.ordinal));
}

}  // namespace torch_pool
