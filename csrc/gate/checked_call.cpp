#include "gate/checked_call.h"

#include "base/process.h"

namespace torch_pool {
namespace {

thread_local CheckedCall* innermost_call = nullptr;

}  // namespace

CheckedCall::Language CheckedCall::language_;

CheckedCall::CheckedCall(Site::Kind kind, std::string_view what)
    : kind_(kind), what_(what), outer_(std::exchange(innermost_call, this)) {}

CheckedCall::~CheckedCall() { innermost_call = outer_; }

bool CheckedCall::is_wanted() {
  return DeviceGate::is_debugging() && !in_forked_child() &&
         (innermost_call == nullptr || innermost_call->kind_ != Site::Kind::own_operator);
}

Receipt CheckedCall::allocate(DeviceGate& gate, const Request& request) {
  CheckedCall* const call = innermost_call;
  if (call == nullptr) {
    return gate.debugger().allocate(request, {&language_.locate(Site::Kind::own_operator, {})});
  }
  const bool is_own = call->kind_ == Site::Kind::own_operator;
  // A foreign call may be written in Python, and be at another line by now.
  const Site& site = is_own ? call->site() : language_.locate(call->kind_, call->what_);
  return gate.debugger().allocate(
      request, {.site = &site, .uses_it = is_own, .keeps_it = !is_own || call->outer_ != nullptr});
}

void CheckedCall::note_pointer(c10::StorageImpl& storage, Site::Kind kind) {
  DeviceGate* const gate = is_wanted() ? DeviceGate::of(storage.device()) : nullptr;
  if (gate == nullptr) return;
  const DebugAllocator::Operand operand{address_in(storage)};
  gate->debugger().begin(language_.locate(kind, {}), gate->backend().current_stream(),
                         {&operand, 1});
}

void CheckedCall::check_all() {
  for (DeviceGate* gate = DeviceGate::first(); gate != nullptr; gate = gate->next()) {
    gate->debugger().check_all();
  }
}

void CheckedCall::raise_any() {
  for (DeviceGate* gate = DeviceGate::first(); gate != nullptr; gate = gate->next()) {
    if (const auto message = gate->debugger().take_report()) language_.raise(*message);
  }
}

void CheckedCall::add(const c10::IValue& value, bool is_written) {
  for_each_storage(value, [&](c10::StorageImpl& storage) {
    DeviceGate* const gate = DeviceGate::of(storage.device());
    if (gate == nullptr) return;
    if (legs_.empty() || legs_.back().first != gate) legs_.emplace_back().first = gate;
    legs_.back().second.push_back({address_in(storage), is_written});
  });
}

const Site& CheckedCall::site() {
  if (site_ == nullptr) site_ = &language_.locate(kind_, what_);
  return *site_;
}

void CheckedCall::tell_each(Step step) {
  for (const auto& [gate, operands] : legs_) {
    (gate->debugger().*step)(site(), gate->backend().current_stream(), operands);
  }
}

void CheckedCall::begin() {
  tell_each(&DebugAllocator::begin);
  if (!legs_.empty()) raise_any();
}

void CheckedCall::end() {
  if (kind_ == Site::Kind::foreign_call) tell_each(&DebugAllocator::end);
  if (!legs_.empty()) raise_any();
}

}  // namespace torch_pool
