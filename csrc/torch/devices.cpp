#include "torch/devices.h"

#include <c10/cuda/CUDACachingAllocator.h>

#include "cooperation/newcomer.h"
#include "gate/device_gate.h"
#include "torch/callers.h"
#include "torch/cuda_extras.h"

namespace torch_pool {
namespace {

void collect_shared() {
  for (const std::string& name : c10::FreeCudaMemoryCallbacksRegistry()->Keys()) {
    c10::FreeCudaMemoryCallbacksRegistry()->Create(name)->Execute();
  }
}

void make_room_to_start(Pool& pool) {
  if (pool.settings().cooperate && !c10::cuda::hasPrimaryContext(device_of(pool))) {
    make_room_for_context(pool.driver());
  }
}

}  // namespace

Devices::Devices() {
  surroundings_.release_inherited = [this] { return release_inherited_.load()(); };
  surroundings_.collect_shared = collect_shared;
  // Until PyTorch allocates here, it does not say when it captures a graph.
  settings_.fences = false;
}

void Devices::open() {
  const std::scoped_lock lock(mutex_);
  if (is_open()) return;
  Settings settings = settings_;
  if (!settings.budget) {
    using Options = c10::cuda::CUDACachingAllocator::CUDAAllocatorConfig;
    settings.budget = budget_of(Options::per_process_memory_fraction());
  }
  const c10::DeviceIndex count = c10::cuda::device_count_ensure_non_zero();
  while (std::ssize(guards_) < count) {
    const int ordinal = static_cast<int>(guards_.size());
    const auto device = open_cuda_device(ordinal, extras_for(ordinal));
    guards_.push_back(std::make_shared<Guard>(device, settings, surroundings_));
    pools_.push_back(&guards_.back()->pool());
    DeviceGate::attach(
        {c10::kCUDA, static_cast<c10::DeviceIndex>(ordinal)}, guards_.back(),
        {[this, ordinal] { return current_stream(static_cast<c10::DeviceIndex>(ordinal)); },
         [this](c10::Stream stream) { return use_of(c10::cuda::CUDAStream(stream)).stream; },
         cublas_workspaces});
    make_room_to_start(*pools_.back());
    if (preparation_) preparation_(*pools_.back());
    for (int turn = 0; turn < turns_; ++turn) guards_.back()->cooperation().enter_scope({}, false);
  }
  count_.store(pools_.size(), std::memory_order_release);
}

const std::shared_ptr<Guard>& Devices::guard(int device) {
  if (!is_open()) open();
  TORCH_CHECK(device >= 0 && device < std::ssize(guards_), "Invalid device argument ", device,
              ": this process sees ", guards_.size(), " GPU(s)");
  return guards_[static_cast<std::size_t>(device)];
}

Settings Devices::settings() { return copy_under(mutex_, settings_); }

void Devices::configure(const Configurator::Change& change) {
  std::unique_lock lock(mutex_);
  if (is_open()) {
    lock.unlock();
    configure_open_devices(change);
    lock.lock();
  }
  change(settings_);
}

void Devices::configure_open_devices(const Configurator::Change& change) {
  const auto apply = [&](std::size_t device, const Configurator::Change& own) {
    guards_[device]->configure(own, stream_if_started(device_of(*pools_[device])),
                               Configurator::Scope::process);
  };
  std::vector<Settings> earlier;
  try {
    while (earlier.size() < guards_.size()) {
      const Settings before = pools_[earlier.size()]->settings();
      apply(earlier.size(), change);
      if (!before.cooperate) make_room_to_start(*pools_[earlier.size()]);
      earlier.push_back(before);
    }
  } catch (...) {
    for (std::size_t device = 0; device < earlier.size(); ++device) {
      apply(device, [&](Settings& settings) { settings = earlier[device]; });
    }
    throw;
  }
}

void Devices::prepare_each(std::function<void(Pool&)> step) {
  const std::scoped_lock lock(mutex_);
  preparation_ = std::move(step);
  for (Pool* pool : pools_) preparation_(*pool);
}

void Devices::enter_turn() {
  std::unique_lock lock(mutex_);
  ++turns_;
  const std::vector<std::shared_ptr<Guard>> guards = guards_;
  lock.unlock();
  std::exception_ptr failure;
  for (const std::shared_ptr<Guard>& guard : guards) {
    const Stream stream = stream_if_started(device_of(guard->pool()));
    try {
      guard->cooperation().enter_scope({stream}, !failure);
    } catch (...) {
      failure = std::current_exception();
    }
  }
  if (failure) std::rethrow_exception(failure);
}

void Devices::leave_turn() {
  const std::scoped_lock lock(mutex_);
  if (turns_ == 0) return;
  --turns_;
  for (const std::shared_ptr<Guard>& guard : guards_) guard->cooperation().leave_scope();
}

}  // namespace torch_pool
