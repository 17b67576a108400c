#include "gate/watched_use.h"

#include "base/process.h"

namespace torch_pool {
namespace {

void note_use_on(const DeviceGate& gate, Address block) {
  gate.guard().watch().note(block);
  Cooperation& cooperation = gate.guard().cooperation();
  if (cooperation.is_evicted()) cooperation.await_memory({gate.backend().current_stream()});
}

bool has_unreadable(Guard& guard) { return guard.watch().has(UseWatch::Reason::paused); }

void refuse(const Guard& guard, const std::string& subject) {
  guard.runtime().refuse_paused(subject +
                                " is paused, and has no memory behind it; call"
                                " torch_pool.resume() first");
}

}  // namespace

void WatchedUse::add(const c10::IValue& argument) {
  for_each_storage(argument, [&](c10::StorageImpl& storage) {
    DeviceGate* const gate = DeviceGate::watching(storage.device());
    if (gate != nullptr && address_in(storage) != Address{}) {
      blocks_.emplace_back(gate, address_in(storage));
    }
  });
}

void WatchedUse::begin(bool enters) {
  if (blocks_.empty() || in_forked_child() || Offloader::is_running()) return;
  if (enters) inside_.emplace(blocks_.front().first->guard().runtime());
  for (const auto& [gate, block] : blocks_) note_use_on(*gate, block);
  // Another thread may have paused something during those waits.
  for (const auto& [gate, block] : blocks_) {
    Guard& guard = gate->guard();
    if (has_unreadable(guard) && guard.pool().is_unreadable(block)) refuse(guard, "this tensor");
  }
}

void WatchedUse::before_replay(const std::function<PoolId()>& pool) {
  if (!DeviceGate::any_watches() || in_forked_child()) return;
  for (const DeviceGate* gate = DeviceGate::first(); gate != nullptr; gate = gate->next()) {
    Guard& guard = gate->guard();
    if (guard.watch().is_on()) note_use_on(*gate, {});
    if (has_unreadable(guard) && guard.pool().is_unreadable(pool())) refuse(guard, "this graph");
  }
}

}  // namespace torch_pool
