// What is dropped, and in which order replays run on streams that lag.

#include "offload/framework.h"

namespace torch_pool::testing {
namespace {

using Tensor = Framework::Tensor;
constexpr Bytes kSize = 2 * kMiB;

/// Each layer saves what a product has made, and what an activation function makes of that.
struct Layers : Framework {
  explicit Layers(const Settings& settings) : Framework(kGiB, settings) {}

  Tensor call(Forecast::Key anchor, const std::vector<Tensor>& reads, Replay replay = {}) {
    const Operator op{.action = replay ? 2U : 1U,
                      .stream = kMain,
                      .reads = reads,
                      .makes = {kSize},
                      .anchor = anchor,
                      .replay = std::move(replay)};
    return run(op, [](const auto& /*addresses*/, const auto& /*results*/) {}).front();
  }
  void forward(Forecast::Key layers, const Replay& replay) {
    saved = {call(1000, {})};
    for (Forecast::Key layer = 1; layer <= layers; ++layer) {
      saved.push_back(call(layer, {saved.back()}));
      saved.push_back(call(0, {saved.back()}, replay));
    }
  }
  void backward() {
    for (Tensor gradient = saved.back(); !saved.empty(); saved.pop_back()) {
      gradient = call(2000 + saved.size(), {gradient, saved.back()});
    }
  }
  void train(Forecast::Key layers) {
    forward(layers, [this](const auto& /*addresses*/) { ++replays; });
    backward();
  }
  [[nodiscard]] static bool is_dropped(const Tensor& tensor) {
    return kNowhere.contains({tensor->address, 0});
  }

  void queue(Stream stream, Address address, int number) {
    device->launch(stream, {address, kSize}, 1,
                   [this, number](const SimMemory& /*memory*/) { order.push_back(number); });
  }

  std::vector<int> order;  ///< In which the queued kernels have run.
  std::vector<Tensor> saved;
  int replays = 0;
};

constexpr Settings kAlone{.budget = Quantity{128 * kMiB}, .recompute = true};

TEST(recomputing_alone_fits_the_first_step_with_no_host_memory) {
  Layers job(kAlone);
  job.train(40);
  EXPECT(job.replays >= 16 && job.replays <= 24 && job.device->used_on_host() == 0);
}

TEST(a_replay_that_is_larger_than_the_budget_drops_again_as_it_goes) {
  Layers job({.budget = Quantity{32 * kMiB}, .recompute = true});
  job.saved = {job.call(1000, {})};
  while (job.saved.size() < 100) {
    job.saved.push_back(job.call(0, {job.saved.back()}, [](const auto& /*addresses*/) {}));
  }
  job.backward();
  EXPECT(job.saved.empty() && job.device->used_on_host() == 0);
}

TEST(a_device_without_host_pages_recomputes_under_offload) {
  Layers job({.budget = Quantity{128 * kMiB}, .offload = Quantity{kGiB}});
  job.device->set_saboteur([](std::string_view call) {
    if (call == "create_host_page") throw DriverError("not supported");
  });
  job.train(40);
  EXPECT(job.replays > 0 && job.device->used_on_host() == 0);
}

TEST(the_bus_takes_what_cannot_be_made_again_and_the_rest_is_dropped) {
  Layers job({.budget = Quantity{128 * kMiB}, .offload = Quantity{kGiB}});
  for (int step = 0; step < 6; ++step) job.train(48);
  job.forward(48, [](const auto& /*addresses*/) {});
  int sent = 0;
  int dropped = 0;
  for (std::size_t at = 0; at < job.saved.size(); ++at) {
    const bool is_dropped = Layers::is_dropped(job.saved[at]);
    const bool is_sent = !is_dropped && !job.pool().owns(job.saved[at]->address);
    EXPECT(at == 0 || !(at % 2 == 0 ? is_sent : is_dropped));
    sent += is_sent ? 1 : 0;
    dropped += is_dropped ? 1 : 0;
  }
  EXPECT(sent > 0 && dropped > sent);
}

TEST(a_tensor_that_the_program_can_reach_is_not_dropped) {
  Layers job(kAlone);
  const Tensor first = job.call(0, {job.saved.emplace_back(job.call(1, {}))}, [](const auto&) {});
  const Tensor source = job.saved.front();
  first->is_reachable = true;
  job.forward(50, [](const auto& /*addresses*/) {});
  EXPECT(!Layers::is_dropped(first) && Layers::is_dropped(job.saved[2]));
}

TEST(a_write_on_another_stream_waits_for_the_replay_that_reads_its_tensor) {
  Layers job(kAlone);
  job.forward(40,
              [&](const std::vector<Address>& addresses) { job.queue(kMain, addresses[0], 1); });
  job.device->synchronize();
  EXPECT(Layers::is_dropped(job.saved[2]));
  job.run(
      {.stream = kSide, .writes = {job.saved[1]}},
      [&](const auto& addresses, const auto& /*results*/) { job.queue(kSide, addresses[0], 2); });
  job.device->advance(kSide, 100);
  job.device->synchronize();
  EXPECT(job.order == std::vector({1, 2}));
}

TEST(a_dropped_block_is_not_reused_while_another_stream_reads_it) {
  Layers job(kAlone);
  const Tensor source = job.call(1, {});
  const Tensor tensor = job.call(0, {source}, [](const auto& /*addresses*/) {});
  const Address block = tensor->address;
  job.run(
      {.stream = kSide, .reads = {tensor}},
      [&](const auto& addresses, const auto& /*results*/) { job.queue(kSide, addresses[0], 1); });
  job.forward(40, [](const auto& /*addresses*/) {});
  const auto is_there = [&](const Tensor& each) { return each->address == block; };
  if (std::ranges::any_of(job.saved, is_there)) job.queue(kMain, block, 2);
  job.device->advance(kMain, 1000);
  job.device->synchronize();
  EXPECT(Layers::is_dropped(tensor) && job.order.front() == 1);
}

TEST(a_source_of_another_stream_is_not_reused_while_a_replay_reads_it) {
  Layers job(kAlone);
  Tensor source = job.allocate(kSize, kSide);
  job.run({.stream = kSide, .writes = {source}},
          [](const auto& /*addresses*/, const auto& /*results*/) {});
  const Tensor tensor = job.call(0, {source}, [](const auto& /*addresses*/) {});
  job.forward(40, [](const auto& /*addresses*/) {});
  job.saved.clear();
  job.device->synchronize();
  job.offloader().remake(tensor->address);
  job.queue(kMain, source->address, 1);
  const Address block = std::exchange(source, nullptr)->address;
  EXPECT(job.allocate(kSize, kSide)->address != block);
  job.device->synchronize();
}

TEST(a_replay_that_fails_leaves_its_tensor_to_be_made_later) {
  Layers job(kAlone);
  bool fails = true;
  job.forward(40, [&](const auto& /*addresses*/) {
    if (fails) throw std::runtime_error("injected");
  });
  EXPECT_THROWS(std::runtime_error, job.call(0, {job.saved[2]}), "injected");
  EXPECT(Layers::is_dropped(job.saved[2]));
  fails = false;
  job.backward();
  EXPECT_EQ(job.pool().live_bytes(), 0);
}

}  // namespace
}  // namespace torch_pool::testing
