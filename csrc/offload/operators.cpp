#include "offload/operators.h"

#include <bit>

#include "base/on_exit.h"

namespace torch_pool {
namespace {

bool is_anchor(const Tracked& tensor) {
  return tensor.is_lasting || tensor.uses >= kOffload.uses_of_an_anchor;
}

double crossings_of(const Call& call, const Operand& operand, bool wants_copy) {
  if (operand.is_written) return kOffload.cost_of_write;
  return call.has_indices && !wants_copy ? kOffload.cost_of_lookup : 1;
}

}  // namespace

void Operators::begin(Call& call, Gate& gate) {
  Forecast::Key anchor = 0;
  bool has_any = false;
  for (Operand& operand : call.operands) {
    find(operand, gate);
    if (!operand.tracked) continue;
    scheduler_.unlist(*operand.tracked);
    ++operand.tracked->calls;
    if (anchor == 0 && is_anchor(*operand.tracked)) anchor = operand.tracked->name;
    has_any = true;
  }
  for (const Operand& operand : call.operands) {
    if (operand.tracked) remake(*operand.tracked);
  }
  if (call.kind == Call::Kind::delegates || (!has_any && call.anchor == 0)) return;
  advance({call.action, anchor != 0 ? anchor : call.anchor});
  if (!has_any) return;
  tape_.note_direction(call.is_backward);

  const bool is_plain = can_order(call);
  for (std::size_t at = 0; at < call.operands.size(); ++at) {
    if (!call.operands[at].tracked) continue;
    learn(call, at);
    is_plain ? note_value(call.operands[at]) : expose(*call.operands[at].tracked);
  }
  for (Operand& operand : call.operands) {
    if (operand.tracked && operand.is_written) before_write(*operand.tracked, call.stream);
  }
  for (Operand& operand : call.operands) {
    if (operand.tracked) access_.prepare(call, operand, is_plain);
  }
  if (call.host_bytes > 0 && is_plain) call.began = meter_.start(call.stream);
  if (scheduler_.recomputes() && is_plain) costs_.begin(call);
}

bool Operators::can_order(const Call& call) {
  return call.kind == Call::Kind::computes && !pool_.captures().any() &&
         mover_.can_order(call.stream);
}

void Operators::note_value(Operand& operand) {
  Tracked& tensor = *operand.tracked;
  if (Tape::has_made(tensor)) tensor.holder->note_view(operand.view);
  if (scheduler_.recomputes()) operand.value = Tape::value_of(tensor);
}

void Operators::remake(Tracked& tensor) {
  if (tensor.state == Tracked::State::dropped) replayer_.remake({&tensor});
}

void Operators::before_write(Tracked& tensor, std::optional<Stream> stream) {
  if (!tensor.dependents.empty()) forget_dead();
  if (!tensor.dependents.empty()) replayer_.remake(tensor.dependents);
  mover_.follow_replays(tensor, stream);
  Tape::end_value(tensor);
}

void Operators::find(Operand& operand, Gate& gate) {
  operand.tracked = inventory_.around(operand.start);
  if (!operand.tracked || operand.tracked->is_exposed) {
    if (operand.tracked && operand.tracked->address != operand.start) operand.tracked.reset();
    return;
  }
  Tracked& tensor = *operand.tracked;
  const bool is_whole = tensor.address == operand.start;
  if (!tensor.holder && is_whole) {
    tensor.holder = gate.hold(operand.storage);
    if (tensor.maker == std::thread::id{} && gate.may_know(operand.storage, tensor.address))
      tensor.holder.reset();
  }
  const bool is_watched = tensor.holder && tensor.holder->is(operand.storage) && is_whole &&
                          (tensor.calls_in_place > 0 || tensor.holder->is_marked());
  if (!is_watched) note_exposed(tensor);
  if (!is_whole) operand.tracked.reset();
}

void Operators::advance(Forecast::Event event) {
  event.need = scheduler_.need();
  plan_.sample(event.need - event.taken);
  forecast_.advance(event);
  inventory_.begin_event();
  plan_.sample(event.need);
}

void Operators::learn(const Call& call, std::size_t index) {
  const Operand& operand = call.operands[index];
  Tracked& tensor = *operand.tracked;
  const Forecast::Tick now = forecast_.now();
  if (operand.is_written) tensor.last_write = now;
  tensor.is_trained = tensor.is_trained || operand.is_trained;
  if (tensor.last == now) return;  // The call has it twice.

  const bool is_wanted = Access::wants_copy(call, operand);
  const bool can_be_copied =
      call.kind == Call::Kind::computes && !operand.is_written && operand.may_be_copy;
  const Forecast::Tick gap = now - std::exchange(tensor.last, now);
  if (tensor.last_use != 0) {
    forecast_.learn(tensor.last_use,
                    {gap, false, is_wanted && can_be_copied, Access::part_of(operand)});
  }
  tensor.last_use = forecast_.key(index);
  const bool has_come_round = tensor.last_use == tensor.sampled_use;
  if (std::has_single_bit(tensor.uses)) tensor.sampled_use = tensor.last_use;
  tensor.next = forecast_.after(tensor.last_use);
  tensor.crossings += crossings_of(call, operand, is_wanted) *
                      static_cast<double>(operand.part.size) / static_cast<double>(tensor.size);
  tensor.is_rewritten = tensor.is_rewritten || (operand.is_written && tensor.uses > 0);
  // Weights and optimizer state are loaded or drawn, and not computed from other tensors.
  const bool is_source = tensor.uses++ == 0 && operand.is_written && !call.reads_device;
  const bool has_outlived_step =
      has_come_round && now > tensor.born + (2 * forecast_.step_length());
  // With deterministic algorithms, PyTorch fills even a tensor that it is about to compute.
  if (tensor.uses == 2 && operand.is_written && call.reads_device && now <= tensor.born + 2) {
    tensor.is_lasting = false;
  }
  tensor.is_lasting = tensor.is_lasting || is_source || has_outlived_step;
  if (is_wanted) inventory_.note_needed(tensor);
}

void Operators::end(Call& call, std::span<Operand> results, Gate& gate) {
  Bytes made = 0;
  for (Operand& result : results) made += adopt(call, result, gate) ? result.part.size : 0;
  if (call.kind == Call::Kind::computes) {
    costs_.end(call, made);
    for (const Operand& operand : call.operands) {
      if (!operand.tracked || !operand.is_written) continue;
      Tape::end_value(*operand.tracked);
      if (results.size() == 1 && made == 0) results.front().tracked = operand.tracked;
    }
    if (call.recipe && can_order(call)) tape_.record(call, results);
  }
  access_.finish(call);
}

/// If the call has made it, nobody else can have seen its address.
bool Operators::adopt(Call& call, Operand& result, Gate& gate) {
  const Inventory::Entry made = inventory_.around(result.start);
  if (!made || made->serial < call.first_serial || made->maker != std::this_thread::get_id()) {
    return false;
  }
  find(result, gate);
  if (made->is_exposed) return true;
  scheduler_.unlist(*made);
  if (call.kind == Call::Kind::computes && made->uses == 0) {
    made->uses = 1;
    call.host_bytes += made->demoted;
  }
  if (made->state == Tracked::State::in_block && !made->is_lasting && made->is_ordinary &&
      !made->is_movable) {
    inventory_.set_movable(*made, true);
    if (!result.is_in_list) inventory_.note_needed(*made);
  }
  if (mover_.can_order(call.stream)) {
    mover_.await(*made, call.stream);
    scheduler_.list(*made);
  } else {
    note_exposed(*made);
  }
  return true;
}

void Operators::note_allocation(Range block) {
  advance({.taken = block.size});
  costs_.restart();
  Tracked* tensor = inventory_.add(block.start);
  if (tensor == nullptr) return;
  tensor->maker = std::this_thread::get_id();
  tensor->name = tensor->last_use = forecast_.key(0);
  tensor->next = forecast_.after(tensor->last_use);
  meter_.step().spilled += tensor->demoted;
}

void Operators::note_free(Tracked& tensor) {
  if (tensor.last_use != 0) forecast_.learn(tensor.last_use, {forecast_.now() - tensor.last, true});
  plan_.note_free(tensor);
  scheduler_.unlist(tensor);
  mover_.discard(tensor);
  // A source goes first only if the offloader goes too.
  while (!tensor.dependents.empty()) dropper_.let_go(*tensor.dependents.back());
  scheduler_.note_dependents(dropper_.let_go(tensor));
  Tape::end_value(tensor);
  tensor.holder.reset();
  inventory_.remove(tensor);
}

void Operators::forget_dead() {
  std::uint64_t before = Inventory::next_serial();
  while (Tracked* tensor = dropper_.last_dead(before)) note_free(*inventory_.entry(*tensor));
}

void Operators::expose(Tracked& tensor) {
  if (tensor.is_exposed) return;
  access_.bring_back(tensor, true);
  note_exposed(tensor);
}

void Operators::bring_back(Tracked& tensor) {
  access_.bring_back(tensor, false);
  if (tensor.state != Tracked::State::dropped) return;
  const Room::Reading room = pool_.room().read();
  if (room.on_device + inventory_.dropped_bytes() + dropper_.burst() <= room.usable) remake(tensor);
}

void Operators::note_exposed(Tracked& tensor) {
  scheduler_.unlist(tensor);
  {
    ++tensor.calls;  // So nothing that is dropped meanwhile has it for a source.
    const OnExit done([&] { --tensor.calls; });
    remake(tensor);
    before_write(tensor, std::nullopt);
  }
  mover_.keep(tensor);
  tensor.copy.reset();
  tensor.holder.reset();
  tensor.is_exposed = true;
  inventory_.set_movable(tensor, false);
  if (const auto ready = std::exchange(tensor.ready, nullptr)) ready->host_wait();
}

}  // namespace torch_pool
