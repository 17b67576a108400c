#include "gate/device_gate.h"

#include "base/hash.h"
#include "base/process.h"
#include "gate/dispatch.h"

namespace torch_pool {
namespace {

/// The pointers that the program has taken, with one slot for each hash of an address.
///
/// A slot names the storage too, so a later tensor at the same address is not mistaken for it. A
/// slot that two addresses have met in says yes to all, which costs only speed.
class KnownPointers {
 public:
  void add(const c10::StorageImpl& storage, Address block) {
    std::atomic<std::uint64_t>& slot = slot_of(block);
    // A storage that does not own its memory must not take the place of the one that does.
    const std::uint64_t name = name_of(storage.resizable() ? &storage : nullptr, block);
    for (std::uint64_t old = slot; old != name && old != kAny;) {
      const bool is_same_address = old == 0 || (old ^ name) >> kStorageBits == 0;
      if (slot.compare_exchange_weak(old, is_same_address ? name : kAny)) return;
    }
  }
  [[nodiscard]] bool has(const void* storage, Address block) {
    const std::uint64_t found = slot_of(block);
    return found == kAny || found == name_of(storage, block) || found == name_of(nullptr, block);
  }

 private:
  static constexpr std::uint64_t kAny = ~std::uint64_t{0};
  static constexpr unsigned kStorageBits = 24;

  static std::uint64_t name_of(const void* storage, Address block) {
    const std::uint64_t hash = scattered(raw(from_pointer<Address>(storage)));
    return (raw(block) / kAlignment << kStorageBits) | (hash >> (64 - kStorageBits));
  }
  std::atomic<std::uint64_t>& slot_of(Address block) {
    return slots_.at((Forecast::combine(raw(block), 0) >> 32U) % slots_.size());
  }

  std::array<std::atomic<std::uint64_t>, 1U << 18U> slots_{};
};

KnownPointers known_pointers;

}  // namespace

void DeviceGate::attach(c10::Device device, std::shared_ptr<Guard> guard, Backend backend) {
  auto* const gate = new DeviceGate(device, std::move(guard), std::move(backend));
  if (!is_debugging()) gate->offloader().set_gate(*gate);
  gate->guard().watch().set_gate([](bool is_on) {
    watching_ += is_on ? 1 : -1;
    if (is_on) intercept_operators();
  });
  gate->next_ = first_;
  while (!first_.compare_exchange_weak(gate->next_, gate)) {
  }
}

DeviceGate* DeviceGate::of(c10::Device device) {
  DeviceGate* gate = first_;
  while (gate != nullptr && gate->device_ != device) gate = gate->next_;
  return gate;
}

DeviceGate* DeviceGate::up_for(c10::Device device) {
  DeviceGate* const gate = of(device);
  return gate != nullptr && gate->offloader().is_awake() ? gate : nullptr;
}

DeviceGate* DeviceGate::watching(c10::Device device) {
  DeviceGate* const gate = of(device);
  return gate != nullptr && gate->guard().watch().is_on() ? gate : nullptr;
}

void DeviceGate::start_debugging() {
  // The offloader takes each tensor for the start of its block.
  const auto refuse = [] {
    throw Error("debug cannot be turned on once the job has begun to offload or recompute");
  };
  if (any_is_up()) refuse();
  for (const DeviceGate* gate = first_; gate != nullptr; gate = gate->next_) {
    if (!gate->offloader().remove_gate()) refuse();
  }
  is_debugging_ = true;
  intercept_operators();
}

StreamClocks& DeviceGate::clocks() {
  static auto* const instance = new StreamClocks;
  return *instance;
}

void DeviceGate::expose(c10::StorageImpl& storage) {
  const Address start = address_in(storage);
  if (start == Address{} || storage.nbytes() < Offloading::kSmallest) return;
  known_pointers.add(storage, start);
  if (DeviceGate* gate = any_is_up() ? up_for(storage.device()) : nullptr) {
    gate->offloader().expose(start);
    known_pointers.add(storage, address_in(storage));
  }
}

void DeviceGate::remake(c10::StorageImpl& storage) {
  if (!any_is_up() || !kNowhere.contains({address_in(storage), 0})) return;
  if (DeviceGate* gate = up_for(storage.device())) gate->offloader().remake(address_in(storage));
}

void DeviceGate::before_capture(c10::Device device) {
  if (DeviceGate* gate = up_for(device)) gate->offloader().before_capture();
  if (DeviceGate* gate = is_debugging() ? of(device) : nullptr) {
    gate->debugger_.before_capture(gate->backend_.current_stream());
  }
}

void DeviceGate::raise() {
  ++raised_;
  intercept_operators();
}

std::unique_ptr<Holder> DeviceGate::hold(void* storage) {
  return hold_storage(*static_cast<c10::StorageImpl*>(storage), free_moved);
}

bool DeviceGate::may_know(const void* storage, Address block) {
  return known_pointers.has(storage, block);
}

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
