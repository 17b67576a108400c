#include "trace/replay.h"

#include <deque>

#include "sim/sim_driver.h"

namespace torch_pool {
namespace {

/// Stands for the kernel that a job would run on a block it has just allocated or shared.
using Work = std::function<void(Stream, Address)>;

constexpr std::size_t kEventsPerProgress = 16384;
constexpr std::size_t kMostSamples = 2000;

/// Follows a replay, event by event.
class Painter {
 public:
  Painter(const Trace& trace, Portrait& portrait)
      : events_(trace.events),
        peak_(trace.peak_live),
        portrait_(portrait),
        stride_((events_.size() / kMostSamples) + 1) {}

  void after(std::size_t index, Pool& pool) {
    const Account account = pool.account();
    const TraceEvent& event = events_[index];
    if (event.kind == TraceEvent::Kind::allocate) live_ += event.size;
    if (event.kind == TraceEvent::Kind::free) live_ -= event.size;
    if (index % stride_ == 0) portrait_.samples.emplace_back();
    Portrait::Sample& sample = portrait_.samples.back();
    sample = {index + 1, std::max(sample.live, live_), std::max(sample.held, account.held),
              std::max(sample.on_host, account.on_host)};
    std::vector<std::size_t>& steps = portrait_.steps;
    if (event.kind == TraceEvent::Kind::step &&
        (steps.empty() || index >= steps.back() + stride_)) {
      steps.push_back(index);
    }
    if (portrait_.at_peak.empty() && live_ == peak_) take_map(index, pool);
  }

  /// A replay that runs out before the peak shows where it did.
  void take_map(std::size_t index, Pool& pool) {
    portrait_.peak_event = index;
    portrait_.at_peak = pool.snapshot().segments;
  }

 private:
  const std::vector<TraceEvent>& events_;
  Bytes peak_;
  Portrait& portrait_;
  std::size_t stride_;
  Bytes live_ = 0;
};

class Player {
 public:
  Player(const Trace& trace, const std::shared_ptr<Driver>& driver, const Settings& settings,
         const Observers& observers, Work work = {})
      : trace_(trace),
        observers_(observers),
        pool_(driver, settings),
        work_(std::move(work)),
        addresses_(trace.allocations) {}
  Player(const Player&) = delete;
  Player& operator=(const Player&) = delete;
  ~Player() {
    for (const Stream stream : streams_) {
      if (stream != Stream{})
        pool_.driver().attempt([&] { pool_.driver().destroy_stream(stream); });
    }
  }

  ReplayResult run() {
    while (streams_.size() < trace_.streams) streams_.push_back(pool_.driver().create_stream());
    Painter painter(trace_, result_.portrait);
    try {
      for (const TraceEvent& event : trace_.events) {
        play(event);
        if (observers_.portrays) painter.after(result_.events, pool_);
        if (++result_.events % kEventsPerProgress == 0 && observers_.progress) {
          observers_.progress(result_.events);
        }
      }
    } catch (const OutOfMemory& error) {
      result_.out_of_memory = error.what();
      result_.portrait.failed_request = error.shortage().requested;
      if (observers_.portrays) painter.take_map(result_.events, pool_);
    }
    if (result_.out_of_memory || trace_.events.back().kind != TraceEvent::Kind::step) end_step();
    result_.stats = pool_.survey();
    result_.portrait.cap = pool_.account().most();
    return result_;
  }

 private:
  void play(const TraceEvent& event) {
    const Stream stream = streams_[event.stream];
    Address& address = addresses_[event.allocation];
    switch (event.kind) {
      case TraceEvent::Kind::allocate:
        address = pool_.allocate({event.size, {stream}}).block.start;
        if (work_) work_(stream, address);
        break;
      case TraceEvent::Kind::use:
        pool_.record_stream(address, pool_.driver(), stream);
        if (work_) work_(stream, address);
        break;
      case TraceEvent::Kind::free:
        pool_.free(address);
        break;
      case TraceEvent::Kind::step:
        end_step();
        break;
      case TraceEvent::Kind::empty_cache:
        pool_.trim({});
        break;
    }
  }

  void end_step() {
    pool_.driver().synchronize();
    const std::uint64_t calls = pool_.stats().activity.driver_calls();
    result_.driver_calls_by_step.push_back(calls - std::exchange(calls_before_, calls));
  }

  const Trace& trace_;
  const Observers& observers_;
  Pool pool_;
  Work work_;
  std::vector<Address> addresses_;
  std::vector<Stream> streams_{Stream{}};
  std::uint64_t calls_before_ = 0;
  ReplayResult result_;
};

}  // namespace

ReplayResult replay(const Trace& trace, const std::shared_ptr<Driver>& driver,
                    const Settings& settings, const Observers& observers) {
  return Player(trace, driver, settings, observers).run();
}

ReplayResult simulate(const Trace& trace, Bytes capacity, const Settings& settings, std::size_t lag,
                      const Observers& observers) {
  const auto device =
      std::make_shared<SimDriver>(DeviceTraits{.capacity = capacity, .has_real_addresses = false});
  device->set_lagging(lag > 0);
  std::deque<Stream> queued;
  const auto launch = [&](Stream stream, Address address) {
    device->launch(stream, {address, kAlignment}, 0);
    queued.push_back(stream);
    if (queued.size() <= lag) return;
    device->advance(queued.front(), 1);
    queued.pop_front();
  };
  return Player(trace, device, settings, observers, lag > 0 ? Work(launch) : Work()).run();
}

}  // namespace torch_pool
