#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string_view>

#include "base/errors.h"
#include "driver/driver.h"
#include "sim/sim_memory.h"
#include "sim/sim_streams.h"
#include "sim/sim_tenancy.h"

namespace torch_pool {

/// What simulated devices share when their streams can wait for each other's events.
struct SimMachine {
  std::mutex mutex;
  SimStreams streams;
  std::map<EventHandle, std::optional<Clock>> events;  ///< Empty if recorded in a capture.
  std::uintptr_t next_handle = 1;
};

/// A device without a GPU. It refuses what the real driver refuses, with `DriverError`, and throws
/// `std::logic_error` for what a real one would let go wrong in silence: a race between streams, an
/// unmap under queued work, or the use of a stream that was destroyed.
class SimDriver final : public Driver {
 public:
  /// Decides whether the named call fails, by throwing `DriverError`.
  using Saboteur = std::function<void(std::string_view call)>;
  /// Hears of each call before it is made, and may hold it open for as long as it likes.
  using Onlooker = std::function<void(std::string_view call)>;
  using Kernel = std::function<void(const SimMemory&)>;

  explicit SimDriver(const DeviceTraits& traits,
                     std::shared_ptr<SimMachine> machine = std::make_shared<SimMachine>());

  /// While streams lag, work runs only through `advance` or when the host waits for it.
  void set_lagging(bool lagging);
  void advance(Stream stream, std::uint64_t tasks);
  /// Queues work on memory of this device, for `owner`. The stream belongs to `device`.
  void launch(Stream stream, Range range, std::uint64_t owner, Kernel kernel = {},
              std::optional<int> device = std::nullopt);

  void begin_capture(Stream stream);
  /// False if the capture was destroyed.
  [[nodiscard]] bool end_capture(Stream stream);
  /// A stream that another library owns. Every other stream lasts, whatever its number.
  [[nodiscard]] Stream create_external_stream(StreamOptions options = {});

  /// From now on, this is one device with all others of that `uuid`, in any process of this user.
  /// Call it before allocating. Throws `Error` without a usable shared folder.
  void share_with_other_processes(const std::string& uuid);
  /// Another process tries to hold this much of the device in all. False if too little is free.
  bool set_neighbour(Bytes size);
  [[nodiscard]] Bytes neighbour() const;
  /// How much host memory there is for host pages and pinning.
  void set_host_capacity(Bytes size);
  /// So many of the free bytes are reported as used.
  void set_unreported(Bytes size);
  void set_saboteur(Saboteur saboteur);
  void set_onlooker(Onlooker onlooker);

  [[nodiscard]] Bytes used() const;
  [[nodiscard]] Bytes used_on_host() const;
  /// Pages, mappings, ranges of addresses, pinned buffers and events not yet given back.
  [[nodiscard]] std::size_t resources() const;

  [[nodiscard]] const DeviceTraits& traits() const override { return traits_; }
  [[nodiscard]] std::string uuid() override { return uuid_; }
  Bytes free_memory() override;
  std::optional<Bytes> free_memory_from_outside() override { return free_memory(); }
  std::optional<Bytes> process_memory() override { return used(); }
  HostMemory host_memory() override;
  std::uintptr_t context_handle() override { return reinterpret_cast<std::uintptr_t>(this); }
  void push_context() override {}
  void pop_context() override {}
  Schedule schedule() override { return schedule_; }
  void set_schedule(Schedule schedule) override { schedule_ = schedule; }
  std::optional<Address> reserve_addresses(Bytes size) override;
  void free_addresses(Range range) override;
  std::optional<PageHandle> create_page(Bytes size) override;
  std::optional<PageHandle> create_host_page(Bytes size) override;
  void release_page(PageHandle page) override;
  void map(Range range, PageHandle page) override;
  void grant_access(Range range, std::span<const int> devices) override;
  void unmap(Range range) override;
  Descriptor export_page(PageHandle page) override;
  PageHandle import_page(const Descriptor& descriptor, Bytes size) override;
  std::optional<Address> allocate_segment(Bytes size) override;
  void free_segment(Address segment) override;
  std::string export_segment(Address segment) override;
  Address import_segment(const std::string& token) override;
  void close_segment(Address imported) override;
  std::optional<Address> allocate_pinned(Bytes size, PinOptions options) override;
  void free_pinned(Range range) override;
  bool is_pinned(Address address) override;
  std::optional<Address> allocate_unified(Bytes size) override { return allocate_segment(size); }
  EventHandle record_event(Stream stream) override;
  EventHandle record_timed_event(Stream stream) override { return record_event(stream); }
  /// Simulated work takes no time.
  double seconds_between(EventHandle /*first*/, EventHandle /*second*/) override { return 0; }
  void drop_event(EventHandle event) noexcept override;
  bool has_passed(EventHandle event) override;
  void stream_wait(Stream stream, EventHandle event) override;
  void host_wait(EventHandle event) override;
  void synchronize() override;
  std::vector<Stream> lasting_streams() override;
  bool is_lasting(Stream stream) override;
  Stream null_stream() override { return Stream{}; }
  Stream create_stream(StreamOptions options = {}) override;
  StreamOptions options_of(Stream stream) override;
  void destroy_stream(Stream stream) override;
  bool is_idle(Stream stream) override;
  bool is_capturing(Stream stream) override;
  void fill(Stream stream, Range range, std::uint8_t value) override;
  void copy(Stream stream, Address to, Range from) override;
  std::vector<Fingerprint> fingerprints(Stream stream, std::span<const Range> ranges) override;
  void paint(Stream stream, const RedZones& zones) override;
  void check_zones(Stream stream, std::span<const RedZones> all) override;
  std::optional<Damage> take_damage() override;

 private:
  using Lock = std::unique_lock<std::mutex>;

  /// Tells the onlooker, and takes the machine's lock.
  [[nodiscard]] Lock announce(std::string_view call);
  /// The same for a call that can fail, which gives the saboteur its chance.
  [[nodiscard]] Lock enter(std::string_view call);
  void submit(QueueId queue, Task task);
  [[nodiscard]] Bytes available() const;
  /// Empty if the device is full.
  [[nodiscard]] std::optional<PageHandle> take_page(Bytes size);
  void return_page(PageHandle page);
  [[nodiscard]] Bytes available_on_host() const;
  [[nodiscard]] const Clock& moment_of(EventHandle event) const;
  [[nodiscard]] QueueId queue_of(Stream stream) const;
  [[nodiscard]] bool joins_a_capture(Stream stream) const;
  void require_virtual_memory() const;
  void finish_all_work();

  DeviceTraits traits_;
  std::string uuid_;
  std::shared_ptr<SimMachine> machine_;
  SimMemory memory_;
  std::unique_ptr<SimTenancy> tenancy_;  ///< Null unless other processes share the device.
  std::map<Address, std::pair<Bytes, PageHandle>> segments_;
  std::set<Stream> capturing_;
  std::set<Stream> external_;
  std::set<Stream> destroyed_;
  bool capture_spoiled_ = false;
  bool lagging_ = false;
  std::map<Stream, StreamOptions> stream_options_;
  std::atomic<Schedule> schedule_{Schedule::automatic};
  Bytes host_capacity_ = 256 * kGiB;
  Bytes neighbour_ = 0;
  Bytes unreported_ = 0;
  std::size_t events_ = 0;
  std::optional<Damage> damage_;
  Saboteur saboteur_;
  Onlooker onlooker_;
};

}  // namespace torch_pool
