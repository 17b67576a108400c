// Seeded programs that do not fit, on streams that lag. Each kernel checks the bytes that it reads.

#include <random>
#include <ranges>

#include "offload/framework.h"

namespace torch_pool::testing {
namespace {

class RandomProgram {
 public:
  RandomProgram(std::uint64_t seed, Framework& framework, Stream main = kMain, Stream side = kSide)
      : seed_(seed),
        choices_(seed),
        timing_(seed),
        framework_(framework),
        main_(main),
        side_(side) {}
  RandomProgram(const RandomProgram&) = delete;
  RandomProgram& operator=(const RandomProgram&) = delete;
  ~RandomProgram() { framework_.device->synchronize(); }

  /// Most steps are alike, so that forecasts come true. Some are not.
  void step(int number) {
    while (weights_.size() < kLayers) {
      Value& weight =
          weights_.emplace_back(Value{framework_.allocate(any_size(), main_), 0, main_, main_});
      run(0, main_, {}, {&weight}, 0);
      if (weights_.size() % 5 == 0) weight.kept = framework_.take_pointer(weight.tensor);
    }
    choices_.seed(seed_ + (number % 4 == 3 ? number : 0));
    std::deque<Value> saved{run(1, main_, {&weights_.front()}, {}, any_size())};
    for (Value& weight : weights_) {
      const Stream stream = any_stream();
      saved.push_back(run(2, stream, {&saved.back(), &weight}, {}, any_size()));
      if (one_in(3)) {  // That one was a temporary.
        Value temporary =
            std::exchange(saved.back(), run(2, stream, {&saved.back()}, {}, any_size()));
        drop(temporary);
      }
      do_something_odd(one_in(2) ? weight : saved[choices_() % saved.size()]);
    }
    for (Value& weight : weights_ | std::views::reverse) {
      Value gradient = run(3, any_stream(), {&saved.back(), &weight}, {}, any_size());
      if (one_in(3)) run(4, any_stream(), {&gradient}, {&weight}, 0);
      drop(gradient);
      drop(saved.back());
      saved.pop_back();
    }
    drop(saved.back());
    framework_.pool().check_invariants();
  }

  [[nodiscard]] int wrong_reads() {
    framework_.device->synchronize();
    return wrong_;
  }

 private:
  static constexpr std::size_t kLayers = 14;

  struct Value {
    Framework::Tensor tensor;
    std::uint8_t byte = 0;  ///< What it holds once the queued work is done.
    Stream owner{};
    Stream last{};
    std::optional<Address> kept{};
  };

  bool one_in(unsigned count) { return choices_() % count == 0; }
  Bytes any_size() { return (2 + (choices_() % 3)) * kMiB + (choices_() % 2 * kAlignment); }
  Stream any_stream() { return one_in(4) ? side_ : main_; }

  /// As a correct program does: each stream waits for the one that had the tensor before.
  void hand_over(Value& value, Stream stream) {
    SimDriver& device = *framework_.device;
    if (std::exchange(value.last, stream) == stream) return;
    const Event done(device, device.record_event(stream == main_ ? side_ : main_));
    device.stream_wait(stream, done.handle());
  }
  void drop(Value& value) {
    hand_over(value, value.owner);
    value.tensor.reset();
  }

  /// What one kernel finds in a tensor, and leaves there.
  struct Access {
    Bytes size = 0;
    std::uint64_t name = 0;
    std::optional<std::uint8_t> before{};
    std::optional<std::uint8_t> after{};
  };

  Access launch(Stream stream, Address address, Value& value, bool reads, bool writes) {
    Access access{value.tensor->size, value.tensor->name};
    if (reads) access.before = value.byte;
    if (writes) access.after = value.byte = ++bytes_;
    launch(stream, address, access);
    return access;
  }

  void launch(Stream stream, Address address, const Access& access) {
    const auto kernel = [=, this](const SimMemory& memory) {
      for (const Bytes offset : {Bytes{0}, access.size / 2, access.size - 1}) {
        std::uint8_t found = 0;
        memory.load(address + offset, {&found, 1});
        wrong_ += found != access.before.value_or(found) ? 1 : 0;
        if (access.after) memory.store(address + offset, {&*access.after, 1});
      }
    };
    framework_.device->launch(stream, {address, access.size}, access.name, kernel);
    // The device is sometimes far behind, and each stream by itself.
    const std::vector<Stream> streams = framework_.device->lasting_streams();
    framework_.device->advance(streams[timing_() % streams.size()], timing_() % 3);
  }

  /// Returns what it has made, if anything.
  Value run(Forecast::Key action, Stream stream, const std::vector<Value*>& reads,
            const std::vector<Value*>& writes, Bytes makes, bool takes_lists = false) {
    Framework::Operator op{.action = action, .stream = stream, .takes_lists = takes_lists};
    for (Value* each : reads) op.reads.push_back(each->tensor);
    for (Value* each : writes) op.writes.push_back(each->tensor);
    for (const auto& values : {reads, writes}) {
      for (Value* each : values) hand_over(*each, stream);
    }
    if (makes > 0) op.makes.push_back(makes);
    const auto accesses = std::make_shared<std::vector<Access>>();
    if (action == 2 || action == 5) {
      op.replay = [=, this](const std::vector<Address>& addresses) {
        for (std::size_t at = 0; at < addresses.size(); ++at)
          launch(stream, addresses[at], (*accesses)[at]);
      };
    }
    Value made;
    framework_.run(op, [&](const std::vector<Address>& addresses, const auto& results) {
      const auto use = [&](Value& value, bool is_read, bool is_written) {
        accesses->push_back(
            launch(stream, addresses[accesses->size()], value, is_read, is_written));
      };
      for (Value* each : reads) use(*each, true, false);
      for (Value* each : writes) use(*each, action != 0, true);
      if (makes > 0) use(made = {results[0], 0, stream, stream}, false, true);
    });
    return made;
  }

  void do_something_odd(Value& value) {
    const auto what = choices_() % 12;
    if (what < 2) run(5, any_stream(), {}, {&value}, 0);
    if (what == 2) run(6, any_stream(), {&value}, {}, 0, true);
    if (what == 3 && one_in(2)) value.kept = framework_.take_pointer(value.tensor);
    if (what == 4 && one_in(2)) {
      hand_over(value, value.owner);
      launch(value.owner, framework_.take_pointer_unseen(value.tensor), value, true, true);
    }
    if (what == 5) {  // A Triton kernel.
      const Stream stream = any_stream();
      hand_over(value, stream);
      launch(stream, framework_.take_pointer_to_launch(value.tensor, stream), value, true, true);
    }
    if (value.kept) {
      EXPECT(*value.kept == value.tensor->address);
      hand_over(value, any_stream());
      launch(value.last, *value.kept, value, true, true);
    }
  }

  std::uint64_t seed_;
  std::mt19937_64 choices_;
  std::mt19937_64 timing_;
  int wrong_ = 0;
  std::uint8_t bytes_ = 0;
  Framework& framework_;
  Stream main_;
  Stream side_;
  std::deque<Value> weights_;
};

constexpr Settings kSettings{.offload = Quantity{kGiB}};
constexpr Settings kWithoutTape{.offload = Quantity{kGiB}, .recompute = false};

TEST(a_random_program_that_does_not_fit_reads_the_right_bytes) {
  OffloadReport all;
  for (std::uint64_t seed = 0; seed < from_environment("TORCH_POOL_TEST_SEEDS", 9); ++seed) {
    Framework framework((32 + (seed % 3 * 22)) * kMiB, seed % 4 == 3 ? kWithoutTape : kSettings);
    RandomProgram program(seed, framework);
    for (int step = 0; step < 7; ++step) {
      program.step(step);
      const OffloadReport report = framework.offloader().report();
      all.sent += report.sent;
      all.recomputed += report.recomputed;
      all.fetched += report.fetched;
      all.weights += report.weights + report.state;
    }
    EXPECT_EQ(program.wrong_reads(), 0);
  }
  // Spilling alone would read the right bytes too.
  EXPECT(all.sent > 0 && all.fetched > all.sent && all.weights > 0 && all.recomputed > 0);
}

TEST(two_random_programs_that_never_wait_for_each_other_read_the_right_bytes) {
  for (std::uint64_t seed = 0; seed < 4; ++seed) {
    Framework framework((70 + (seed * 12)) * kMiB, kSettings);
    RandomProgram first(seed, framework);
    RandomProgram second(seed + 100, framework, kThird, Stream{103});
    for (int step = 0; step < 7; ++step) {
      first.step(step);
      second.step(step);
    }
    EXPECT_EQ(first.wrong_reads() + second.wrong_reads(), 0);
  }
}

TEST(a_random_program_reads_the_right_bytes_while_copies_fail) {
  for (std::uint64_t seed = 0; seed < 3; ++seed) {
    Framework framework(48 * kMiB, kSettings);
    RandomProgram program(seed, framework);
    int calls = 0;
    framework.device->set_saboteur([&](std::string_view call) {
      if (call == "copy" && ++calls % 7 == 0) throw DriverError("injected");
    });
    for (int step = 0; step < 5; ++step) program.step(step);
    framework.device->set_saboteur({});
    EXPECT(calls > 70 && program.wrong_reads() == 0);
  }
}

}  // namespace
}  // namespace torch_pool::testing
