#pragma once

#include <c10/core/Stream.h>

#include "debug/debug_allocator.h"
#include "gate/marks.h"
#include "guard/guard.h"
#include "offload/offloader.h"

namespace torch_pool {

/// Ties the tensors of one of PyTorch's devices to a pool's offloader, or to its debugging
/// allocator. Safe from any thread.
///
/// None is ever destroyed, so tensors may be used and freed while the process exits.
class DeviceGate final : public Gate {
 public:
  /// What depends on the kind of device.
  struct Backend {
    std::function<Stream()> current_stream = [] { return Stream{}; };
    std::function<Stream(c10::Stream)> stream_named = [](c10::Stream) { return Stream{}; };
    std::function<std::vector<Address>()> workspaces = [] { return std::vector<Address>{}; };
  };

  /// It takes the place of an earlier one for that device.
  static void attach(c10::Device device, std::shared_ptr<Guard> guard, Backend backend);
  /// Null if none was attached to it.
  [[nodiscard]] static DeviceGate* of(c10::Device device);
  [[nodiscard]] static bool any_is_up() { return raised_.load(std::memory_order_relaxed) > 0; }
  /// Null unless the device's gate is up.
  [[nodiscard]] static DeviceGate* up_for(c10::Device device);
  /// The same for the devices whose `UseWatch` is on.
  [[nodiscard]] static bool any_watches() { return watching_.load(std::memory_order_relaxed) > 0; }
  [[nodiscard]] static DeviceGate* watching(c10::Device device);
  /// Each that `attach` has made, the latest first.
  [[nodiscard]] static DeviceGate* first() { return first_; }
  [[nodiscard]] DeviceGate* next() const { return next_; }

  /// From now on, new tensors of every device come from its `debugger()`, and none is offloaded.
  /// Throws `Error` if some are offloaded already.
  static void start_debugging();
  [[nodiscard]] static bool is_debugging() { return is_debugging_.load(std::memory_order_relaxed); }
  [[nodiscard]] static StreamClocks& clocks();

  /// The program is about to get the address of a storage. It costs next to nothing while the gate
  /// is down.
  static void expose(c10::StorageImpl& storage);

  /// The program is about to get a tensor that only autograd has had, and which may be dropped.
  static void remake(c10::StorageImpl& storage);
  /// A graph may be about to be captured on the device.
  static void before_capture(c10::Device device);

  [[nodiscard]] Guard& guard() const { return *guard_; }
  [[nodiscard]] Offloader& offloader() const { return guard_->offloader(); }
  [[nodiscard]] DebugAllocator& debugger() { return debugger_; }
  [[nodiscard]] const Backend& backend() const { return backend_; }

  void raise() override;
  void lower() override { --raised_; }
  [[nodiscard]] std::unique_ptr<Holder> hold(void* storage) override;
  [[nodiscard]] bool may_know(const void* storage, Address block) override;
  [[nodiscard]] std::vector<Address> workspaces() override { return backend_.workspaces(); }

 private:
  DeviceGate(c10::Device device, std::shared_ptr<Guard> guard, Backend backend)
      : device_(device), guard_(std::move(guard)), backend_(std::move(backend)) {}

  static void free_moved(void* pointer);

  static inline std::atomic<DeviceGate*> first_{nullptr};
  static inline std::atomic<int> raised_{0};
  static inline std::atomic<int> watching_{0};
  static inline std::atomic<bool> is_debugging_{false};
  c10::Device device_;
  std::shared_ptr<Guard> guard_;
  Backend backend_;
  DebugAllocator debugger_{guard_->pool(), guard_->runtime(), clocks()};
  DeviceGate* next_ = nullptr;
};

}  // namespace torch_pool
