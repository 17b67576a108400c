#include "gate/device_gate.h"

#include "base/process.h"
#include "gate/dispatch.h"

namespace torch_pool {
namespace {

/// One flag for each hash of an address that the program has taken while the gate was down. A flag
/// may be set for a block that has been freed since, which costs only speed.
std::atomic<bool>& is_known(Address block) {
  static std::array<std::atomic<bool>, 1U << 18U> flags;
  return flags.at((Forecast::combine(raw(block), 0) >> 32U) % flags.size());
}

}  // namespace

void DeviceGate::attach(c10::Device device, std::shared_ptr<Guard> guard, Backend backend) {
  auto* const gate = new DeviceGate(device, std::move(guard), std::move(backend));
  gate->offloader().set_gate(*gate);
  gate->next_ = first_;
  while (!first_.compare_exchange_weak(gate->next_, gate)) {
  }
}

DeviceGate* DeviceGate::up_for(c10::Device device) {
  for (DeviceGate* gate = first_; gate != nullptr; gate = gate->next_) {
    if (gate->device_ == device) return gate->offloader().is_awake() ? gate : nullptr;
  }
  return nullptr;
}

void DeviceGate::expose(c10::StorageImpl& storage) {
  const Address start = address_in(storage);
  if (start == Address{} || storage.nbytes() < Offloading::kSmallest) return;
  is_known(start).store(true, std::memory_order_relaxed);
  if (DeviceGate* gate = any_is_up() ? up_for(storage.device()) : nullptr) {
    gate->offloader().expose(start);
    is_known(address_in(storage)).store(true, std::memory_order_relaxed);
  }
}

void DeviceGate::remake(c10::StorageImpl& storage) {
  if (!any_is_up() || !kNowhere.contains({address_in(storage), 0})) return;
  if (DeviceGate* gate = up_for(storage.device())) gate->offloader().remake(address_in(storage));
}

void DeviceGate::before_capture(c10::Device device) {
  if (DeviceGate* gate = up_for(device)) gate->offloader().before_capture();
}

void DeviceGate::raise() {
  ++raised_;
  intercept_operators();
}

std::unique_ptr<Holder> DeviceGate::hold(void* storage) {
  return hold_storage(*static_cast<c10::StorageImpl*>(storage), free_moved);
}

bool DeviceGate::may_know(Address block) { return is_known(block); }

void DeviceGate::free_moved(void* pointer) {
  const auto address = from_pointer<Address>(pointer);
  if (in_forked_child()) return;
  for (DeviceGate* gate = first_; gate != nullptr; gate = gate->next_) {
    if (gate->guard_->pool().free(address)) return;
  }
  for (DeviceGate* gate = first_; gate != nullptr; gate = gate->next_) {
    if (gate->offloader().is_awake()) gate->offloader().note_freed_on_host(address);
  }
}

}  // namespace torch_pool
