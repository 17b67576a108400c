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

  std::vector<Tensor> saved;
  int replays = 0;
};

constexpr Settings kAlone{.budget = Quantity{128 * kMiB}, .recompute = true};

TEST(recomputing_alone_fits_the_first_step_with_no_host_memory) {
  Layers job(kAlone);
  job.train(40);
  EXPECT(job.replays >= 16 && job.replays <= 24 && job.device->used_on_host() == 0);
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
  std::vector<int> order;
  const auto queue = [&](Stream stream, Address address, int number) {
    job.device->launch(stream, {address, kSize}, 1,
                       [&order, number](const SimMemory& /*memory*/) { order.push_back(number); });
  };
  job.forward(40, [&](const std::vector<Address>& addresses) { queue(kMain, addresses[0], 1); });
  job.device->synchronize();
  EXPECT(Layers::is_dropped(job.saved[2]));
  job.run({.stream = kSide, .writes = {job.saved[1]}},
          [&](const auto& addresses, const auto& /*results*/) { queue(kSide, addresses[0], 2); });
  job.device->advance(kSide, 100);
  job.device->synchronize();
  EXPECT(order == std::vector({1, 2}));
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
