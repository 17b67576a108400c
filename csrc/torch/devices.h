#pragma once

#include <c10/cuda/CUDAFunctions.h>
#include <c10/cuda/CUDAStream.h>

#include <atomic>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "gate/device_gate.h"

namespace torch_pool {

/// The pool and guard of every GPU in this process. Safe from any thread.
class Devices {
 public:
  Devices();

  /// Makes the pools if they do not exist. That initialises the driver, but creates no context.
  void open();
  [[nodiscard]] bool is_open() const { return count_.load(std::memory_order_acquire) > 0; }

  /// These throw for a device that does not exist.
  [[nodiscard]] Pool& pool(int device) {
    if (static_cast<std::size_t>(device) >= count_.load(std::memory_order_acquire)) [[unlikely]] {
      return guard(device)->pool();
    }
    return *pools_[static_cast<std::size_t>(device)];
  }
  [[nodiscard]] const std::shared_ptr<Guard>& guard(int device);

  /// PyTorch's current device. Asking CUDA for it takes a third of a hit, so one GPU skips that.
  [[nodiscard]] c10::DeviceIndex current() const {
    return count_.load(std::memory_order_relaxed) == 1 ? c10::DeviceIndex{0}
                                                       : c10::cuda::current_device();
  }

  /// The pool's name for a stream that the calling thread uses. See Note [Other contexts].
  [[nodiscard]] Stream stream_named(int device, cudaStream_t handle) {
    return handle == nullptr ? pool(device).driver().null_stream() : from_pointer<Stream>(handle);
  }
  [[nodiscard]] Stream current_stream(c10::DeviceIndex device) {
    // Asking PyTorch for the default stream's handle would take a twentieth of a hit.
    const c10::cuda::CUDAStream stream = c10::cuda::getCurrentCUDAStream(device);
    return stream_named(device, stream.id() == 0 ? nullptr : stream.stream());
  }
  /// Asking PyTorch for a stream can create a context, on a GPU that may be another rank's.
  [[nodiscard]] Stream stream_if_started(c10::DeviceIndex device) {
    return c10::cuda::hasPrimaryContext(device) ? current_stream(device) : Stream{};
  }
  [[nodiscard]] Use use_of(c10::cuda::CUDAStream stream) {
    const c10::DeviceIndex device = stream.device_index();
    return {&pool(device).driver(), stream_named(device, stream.stream())};
  }

  /// Empty until they are opened.
  [[nodiscard]] std::span<Pool* const> pools() const {
    const std::size_t count = count_.load(std::memory_order_acquire);
    return {count > 0 ? pools_.data() : nullptr, count};
  }

  /// Call before the devices are opened.
  void set_runtime(Runtime runtime) { surroundings_.runtime = std::move(runtime); }
  /// From now on, a request that would fail first calls `release`. True means that it made room.
  void set_release_inherited(bool (*release)()) { release_inherited_ = release; }
  /// Those that were given to the whole process.
  [[nodiscard]] Settings settings();
  /// Changes the settings of every device, open or not. If it throws, it has changed none.
  void configure(const Configurator::Change& change);
  /// Runs `step` on every pool, now or as they are opened. It replaces an earlier one.
  void prepare_each(std::function<void(Pool&)> step);

  /// A `turn()` block on every device, open or not. It is entered even if this throws.
  void enter_turn();
  void leave_turn();

 private:
  void configure_open_devices(const Configurator::Change& change);

  std::atomic<std::size_t> count_{0};
  std::atomic<bool (*)()> release_inherited_{[] { return false; }};
  std::vector<Pool*> pools_;
  std::vector<std::shared_ptr<Guard>> guards_;
  std::mutex mutex_;
  Settings settings_ = Settings::for_a_job();
  std::function<void(Pool&)> preparation_;
  int turns_ = 0;
  Guard::Surroundings surroundings_;
};

/// PyTorch's memory fraction as a budget.
inline std::optional<Quantity> budget_of(double fraction) {
  return fraction < 1 ? std::optional(Quantity{0, fraction}) : std::nullopt;
}

inline c10::DeviceIndex device_of(const Pool& pool) {
  return static_cast<c10::DeviceIndex>(pool.driver().traits().ordinal);
}

/// Null unless the debugging mode is on.
inline DebugAllocator* debugger_of(const Pool& pool) {
  if (!DeviceGate::is_debugging()) return nullptr;
  return &DeviceGate::of({c10::kCUDA, device_of(pool)})->debugger();
}

/// Undoes `Devices::stream_named`.
inline cudaStream_t handle_of(Stream stream) {
  auto* const handle = to_pointer<cudaStream_t>(stream);
  return handle == cudaStreamLegacy ? nullptr : handle;
}

/// PyTorch's filter for a route, as a pool takes it.
inline auto on_streams(std::function<bool(cudaStream_t)> filter) {
  return [filter = std::move(filter)](Stream stream) { return filter(handle_of(stream)); };
}

}  // namespace torch_pool
