#include "trace/replay.h"

#include <deque>

#include "driver/sim_driver.h"

namespace torch_pool {
namespace {

/// Stands for the kernel that a job would run on a block it has just allocated or shared.
using Work = std::function<void(Stream, Address)>;

class Player {
 public:
  Player(const Trace& trace, const std::shared_ptr<Driver>& driver, const Settings& settings,
         Work work = {})
      : trace_(trace),
        pool_(driver, settings),
        work_(std::move(work)),
        addresses_(trace.allocations) {}
  Player(const Player&) = delete;
  Player& operator=(const Player&) = delete;
  ~Player() {
    for (const Stream stream : streams_) {
      if (stream != Stream{}) attempt([&] { pool_.driver().destroy_stream(stream); });
    }
  }

  ReplayResult run() {
    while (streams_.size() < trace_.streams) streams_.push_back(pool_.driver().create_stream());
    try {
      for (const TraceEvent& event : trace_.events) {
        play(event);
        ++result_.events;
      }
    } catch (const OutOfMemory& error) {
      result_.out_of_memory = error.what();
    }
    if (result_.out_of_memory || trace_.events.back().kind != TraceEvent::Kind::step) end_step();
    result_.stats = pool_.survey();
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
    }
  }

  void end_step() {
    pool_.driver().synchronize();
    const std::uint64_t calls = pool_.stats().activity.driver_calls();
    result_.driver_calls_by_step.push_back(calls - std::exchange(calls_before_, calls));
  }

  const Trace& trace_;
  Pool pool_;
  Work work_;
  std::vector<Address> addresses_;
  std::vector<Stream> streams_{Stream{}};
  std::uint64_t calls_before_ = 0;
  ReplayResult result_;
};

}  // namespace

ReplayResult replay(const Trace& trace, const std::shared_ptr<Driver>& driver,
                    const Settings& settings) {
  return Player(trace, driver, settings).run();
}

ReplayResult simulate(const Trace& trace, Bytes capacity, const Settings& settings,
                      std::size_t lag) {
  const auto device = std::make_shared<SimDriver>(DeviceTraits{.capacity = capacity});
  device->set_lagging(lag > 0);
  std::deque<Stream> queued;
  const auto launch = [&](Stream stream, Address address) {
    device->launch(stream, {address, kAlignment}, 0);
    queued.push_back(stream);
    if (queued.size() <= lag) return;
    device->advance(queued.front(), 1);
    queued.pop_front();
  };
  return Player(trace, device, settings, lag > 0 ? Work(launch) : Work()).run();
}

}  // namespace torch_pool
