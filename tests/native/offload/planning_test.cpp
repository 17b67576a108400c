// What leaves the device, and when. No kernel runs.

#include <future>

#include "offload/framework.h"
#include "uses/turnstile.h"

namespace torch_pool::testing {
namespace {

using Tensors = std::vector<Framework::Tensor>;
constexpr Bytes kLayer = 2 * kMiB;

struct Job : Framework {
  explicit Job(Bytes budget) : Framework(kGiB, {.offload = Quantity{kGiB}}) { set_budget(budget); }

  void set_budget(Bytes size) {
    guard.configure([&](Settings& settings) { settings.budget = Quantity{size}; });
  }
  Tensors call(const Operator& op) {
    return run(op, [](const auto& /*addresses*/, const auto& /*results*/) {});
  }
  Tensors load(int layers) {
    Tensors weights;
    for (int layer = 0; layer < layers; ++layer) {
      call({.writes = {weights.emplace_back(allocate(kLayer, kMain))}});
    }
    return weights;
  }
  void infer(const Tensors& weights) {
    Tensor x = call({.reads = {weights.front()}, .makes = {kLayer}}).front();
    for (const Tensor& weight : weights) {
      x = call({.action = 2, .reads = {x, weight}, .makes = {kLayer}}).front();
    }
  }
  /// Its weights are small.
  void train(Forecast::Key layers, Bytes size = kLayer) {
    Tensors saved{call({.makes = {size}, .anchor = 1000}).front()};
    for (Forecast::Key layer = 1; layer <= layers; ++layer) {
      saved.push_back(call({.reads = {saved.back()}, .makes = {size}, .anchor = layer}).front());
    }
    for (Tensor gradient = saved.back(); !saved.empty(); saved.pop_back()) {
      const Tensors both{gradient, saved.back()};
      gradient =
          call({.action = 3, .reads = both, .makes = {size}, .anchor = saved.size()}).front();
    }
  }
  Bytes on_host(const Tensors& tensors) {
    Bytes size = 0;
    for (const Tensor& each : tensors) size += pool().demotion().on_host(each->address);
    return size;
  }
};

TEST(a_job_that_fits_never_raises_the_gate) {
  Job job(128 * kMiB);
  job.train(40);
  EXPECT(!job.is_up && job.device->used_on_host() == 0);
}

TEST(only_the_overflow_of_activations_moves_and_a_settled_step_makes_no_driver_call) {
  Job job(64 * kMiB);
  for (int step = 0; step < 6; ++step) job.train(40);
  const Activity before = job.pool().stats().activity;
  job.train(40);
  const OffloadReport report = job.offloader().report();
  EXPECT(report.sent >= 20 * kMiB && report.sent <= 28 * kMiB);
  EXPECT(report.fetched == report.sent && report.in_place == 0 && report.spilled == 0);
  const Activity after = job.pool().stats().activity;
  EXPECT(after.driver_calls() == before.driver_calls() && after.host_waits == before.host_waits);
}

TEST(a_place_that_comes_round_within_a_step_does_not_mislead_the_forecast) {
  Forecast forecast;
  for (int step = 0; step < 3; ++step) {
    for (Forecast::Key layer = 1; layer <= 20; ++layer) forecast.advance({1, layer, layer * kMiB});
    // One gradient is added to in every layer, and so becomes the anchor of them all.
    for (Bytes layer = 20; layer > 0; --layer) {
      forecast.advance({2, 100, layer * kMiB});
      EXPECT(step < 2 || forecast.peak(layer - 1) == layer * kMiB);
    }
  }
}

TEST(copies_start_before_they_are_needed) {
  Job job(64 * kMiB);
  const Tensors weights = job.load(48);
  for (int step = 0; step < 5; ++step) job.infer(weights);
  Framework::Tensor x = job.call({.reads = {weights.front()}, .makes = {kLayer}}).front();
  int copies = 0;
  int late = 0;
  job.device->set_onlooker([&](std::string_view call) { copies += call == "copy" ? 1 : 0; });
  for (const Framework::Tensor& weight : weights) {
    const int before = copies;
    x = job.run(
               {.action = 2, .reads = {x, weight}, .makes = {kLayer}},
               [&](const auto& /*addresses*/, const auto& /*results*/) { late += copies - before; })
            .front();
  }
  job.device->set_onlooker({});
  EXPECT(copies >= 16 && late == 0);
}

TEST(weights_keep_their_addresses_and_those_on_the_host_are_spread_evenly) {
  Job job(64 * kMiB);
  const Tensors weights = job.load(48);
  std::vector<Address> addresses(weights.size());
  std::ranges::transform(weights, addresses.begin(), &Framework::Storage::address);
  for (int step = 0; step < 6; ++step) job.infer(weights);
  EXPECT(std::ranges::equal(weights, addresses, {}, &Framework::Storage::address));
  const OffloadReport report = job.offloader().report();
  EXPECT(report.fetched == report.weights && report.sent == 0);
  for (auto first = weights.begin(); first != weights.end(); first += 8) {
    const Bytes size = job.on_host({first, first + 8});
    EXPECT(size >= 2 * kLayer && size <= 6 * kLayer);
  }
}

TEST(the_model_that_is_called_again_and_again_comes_to_the_device) {
  Job job(64 * kMiB);
  const std::array models{job.load(18), job.load(18), job.load(18)};
  for (const Tensors& model : models) {
    for (int call = 0; call < 8; ++call) job.infer(model);
    EXPECT_EQ(job.on_host(model), 0);
  }
}

TEST(a_workspace_stays_though_no_operator_names_it) {
  Job job(64 * kMiB);
  const Tensors workspace{job.allocate(8 * kMiB, kMain)};
  job.kept_by_libraries = {workspace.front()->address};
  const Tensors weights = job.load(48);
  for (int step = 0; step < 5; ++step) job.infer(weights);
  EXPECT(job.on_host(workspace) == 0 && job.on_host(weights) > 0);
}

TEST(a_graph_gets_room_and_nothing_that_it_may_use_moves_again) {
  Job job(64 * kMiB);
  const Tensors weights = job.load(48);
  const Framework::Tensor x = job.call({.reads = {weights.front()}, .makes = {kLayer}}).front();
  const Address address = x->address;
  Capture capture(job.pool(), *job.device, {1, 0}, {kSide});
  const Framework::Tensor output = job.allocate(16 * kMiB, kSide);
  EXPECT(capture.end());
  for (int step = 0; step < 3; ++step) job.train(40);
  EXPECT(x->address == address);
}

TEST(the_gate_goes_down_and_the_host_memory_goes_back_once_the_job_fits) {
  Job job(64 * kMiB);
  const Tensors weights = job.load(48);
  for (int round = 0; round < 2; ++round) {
    job.set_budget(64 * kMiB);
    for (int step = 0; step < 3; ++step) job.train(40);
    job.set_budget(256 * kMiB);
    for (int step = 0; step < 3; ++step) job.train(40);
    EXPECT(job.is_up && job.on_host(weights) == 0);
    for (int step = 0; step < (round == 0 ? 32 : 128); ++step) job.train(40);
    EXPECT(job.is_up && job.device->used_on_host() == 0);
  }
  for (int step = 0; step < 8 * 128; ++step) job.train(4);
  EXPECT(!job.is_up);
}

TEST(threads_inside_operators_hold_up_a_swap_and_wait_for_one) {
  Rig rig(kGiB);
  const Runtime runtime;
  std::atomic<int> inside{0};
  std::atomic<bool> is_done{false};
  auto worker = std::async(std::launch::async, [&] {
    while (!is_done) {
      const turnstile::Inside operation(runtime);
      ++inside;
      std::this_thread::yield();
      --inside;
    }
  });
  int overlaps = 0;
  int swaps = 0;
  for (const turnstile::Inside own(runtime); swaps < 200;) {
    swaps += turnstile::alone(runtime, rig.pool, [&] {
      std::this_thread::yield();
      overlaps += inside;
    });
  }
  is_done = true;
  worker.get();
  EXPECT_EQ(overlaps, 0);
}

TEST(a_thread_that_sleeps_only_until_the_queue_drains_holds_up_a_swap) {
  Rig rig(kGiB);
  const Range block = rig.stamp(kMiB, 1);
  rig.device->set_lagging(true);
  for (const int launches : {2, 100}) {
    int left = launches;
    Runtime runtime;
    runtime.while_others_sleep = [&](const std::function<void()>& step, bool /*insists*/) {
      if (left-- > 0) rig.device->fill(kMain, block, 2);
      return step(), true;
    };
    const auto swap = [&] { EXPECT(left < 0 && rig.device->is_idle(kMain)); };
    EXPECT_EQ(turnstile::alone(runtime, rig.pool, swap), launches == 2);
  }
}

}  // namespace
}  // namespace torch_pool::testing
