#include "offload/operators.h"

#include <bit>

namespace torch_pool {
namespace {

/// A copy keeps the alignment of its source, by which libraries choose their kernels.
Part aligned(Part part, Bytes whole) {
  const Bytes start = round_down(part.offset, kAlignment);
  return {start, std::min(round_up(part.offset + part.size, kAlignment), whole) - start};
}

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
  if (call.kind == Call::Kind::delegates || (!has_any && call.anchor == 0)) return;
  advance({call.action, anchor != 0 ? anchor : call.anchor});
  if (!has_any) return;

  const bool is_plain =
      call.kind == Call::Kind::computes && !pool_.captures().any() && mover_.can_order(call.stream);
  for (std::size_t at = 0; at < call.operands.size(); ++at) {
    if (!call.operands[at].tracked) continue;
    learn(call, at);
    if (!is_plain) expose(*call.operands[at].tracked);
  }
  for (Operand& operand : call.operands) {
    if (operand.tracked) prepare(call, operand, is_plain);
  }
  if (call.host_bytes > 0 && is_plain) call.began = meter_.start(call.stream);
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
    if (tensor.maker == std::thread::id{} && gate.may_know(tensor.address)) tensor.holder.reset();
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

bool Operators::wants_copy(const Call& call, const Operand& operand) {
  const Bytes others = surplus(call.all_bytes, operand.part.size);
  return !operand.is_in_list && (others * kOffload.size_per_other_operands >= operand.part.size ||
                                 others >= kOffload.large_other_operands);
}

void Operators::learn(const Call& call, std::size_t index) {
  const Operand& operand = call.operands[index];
  Tracked& tensor = *operand.tracked;
  const Forecast::Tick now = forecast_.now();
  if (operand.is_written) tensor.last_write = now;
  tensor.is_trained = tensor.is_trained || operand.is_trained;
  if (tensor.last == now) return;  // The call has it twice.

  const bool is_wanted = wants_copy(call, operand);
  const bool can_be_copied =
      call.kind == Call::Kind::computes && !operand.is_written && operand.may_be_copy;
  const Forecast::Tick gap = now - std::exchange(tensor.last, now);
  if (tensor.last_use != 0) {
    forecast_.learn(tensor.last_use,
                    {gap, false, is_wanted && can_be_copied, aligned(operand.part, tensor.size)});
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
  tensor.is_lasting = tensor.is_lasting || is_source || has_outlived_step;
  if (is_wanted) inventory_.note_needed(tensor);
}

void Operators::prepare(Call& call, Operand& operand, bool may_copy) {
  Tracked& tensor = *operand.tracked;
  const bool is_wanted = may_copy && wants_copy(call, operand);
  mover_.keep(tensor);
  if (tensor.state == Tracked::State::away && !tensor.is_exposed && tensor.calls_in_place == 0 &&
      (tensor.copy || (is_wanted && fetch_now(tensor, {0, tensor.size}, tensor.owner)))) {
    mover_.arrive(tensor);
  }
  if (tensor.is_lasting && tensor.state == Tracked::State::in_block) {
    inventory_.set_movable(tensor, false);
  }
  mover_.await(tensor, call.stream);

  const Part part = aligned(operand.part, tensor.size);
  if (tensor.demoted > 0 && is_wanted && operand.may_be_copy &&
      tensor.last_write != forecast_.now()) {
    scheduler_.note_staging(tensor, part.size);
    const bool has_copy = tensor.copy && tensor.copy->part.contains(part);
    if (has_copy || fetch_now(tensor, part, call.stream)) {
      operand.copy = tensor.copy;
      mover_.await(*operand.copy, call.stream);
      operand.substitute = Address{raw(operand.copy->block) - operand.copy->part.offset};
      if (tensor.is_exposed || tensor.calls_in_place > 0) tensor.copy.reset();
      return;
    }
  }
  tensor.copy.reset();
  operand.is_in_place = true;
  if (tensor.calls_in_place++ == 0 && tensor.holder) tensor.holder->unmark();
  const Bytes on_host = tensor.state == Tracked::State::away ? tensor.size : tensor.demoted;
  const double share = static_cast<double>(on_host) / static_cast<double>(tensor.size);
  call.host_bytes += static_cast<Bytes>(share * static_cast<double>(operand.part.size));
}

bool Operators::fetch_now(Tracked& tensor, Part part, Stream stream) {
  const bool is_away = tensor.state == Tracked::State::away;
  tensor.copy.reset();
  if (part.size > pool_.room().read().usable / 2) return false;
  const auto missing = [&] {
    const Room::Reading room = pool_.room().read();
    return surplus(room.on_device + part.size, room.usable);
  };
  bool is_fetched = false;
  pool_.driver().attempt([&] {
    if (!is_away && scheduler_.make_staging_room(part.size)) {
      is_fetched = mover_.fetch(tensor, part, stream);
      return;
    }
    if (is_away) scheduler_.make_room(part.size);
    if (scheduler_.free_up(missing()); missing() > 0) scheduler_.drop_staged();
    if (missing() > 0) plan_.demote_for_request(missing(), {stream});
    if (missing() > 0) return;
    is_fetched = mover_.fetch(tensor, part, stream);
    if (is_fetched) return;
    scheduler_.free_up(pool_.room().note_shortage(part.size));
    is_fetched = mover_.fetch(tensor, part, stream);
  });
  return is_fetched;
}

void Operators::end(Call& call, std::span<Operand> results, Gate& gate) {
  for (Operand& operand : call.operands) {
    if (!operand.tracked) continue;
    Tracked& tensor = *operand.tracked;
    --tensor.calls;
    if (operand.is_in_place && --tensor.calls_in_place == 0 && tensor.holder) tensor.holder->mark();
    const bool is_used_soon =
        tensor.next && tensor.next->wants_copy && tensor.next->gap < OffloadTuning::kShortGap;
    if (std::exchange(operand.copy, nullptr) && !is_used_soon) tensor.copy.reset();
    scheduler_.list(tensor);
  }
  for (Operand& result : results) adopt(call, result, gate);
  call.operands.clear();
  meter_.stop(std::move(call.began), call.stream, Meter::Cost::in_place);
  if (call.host_bytes > 0) meter_.count_in_place(call.name, call.host_bytes);
}

/// If the call has made it, nobody else can have seen its address.
void Operators::adopt(Call& call, Operand& result, Gate& gate) {
  const Inventory::Entry made = inventory_.around(result.start);
  if (!made || made->serial < call.first_serial || made->maker != std::this_thread::get_id())
    return;
  find(result, gate);
  if (made->is_exposed) return;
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
  if (!mover_.can_order(call.stream)) return note_exposed(*made);
  mover_.await(*made, call.stream);
  scheduler_.list(*made);
}

void Operators::note_allocation(Range block) {
  advance({.taken = block.size});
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
  tensor.holder.reset();
  inventory_.remove(tensor);
}

void Operators::expose(Tracked& tensor) {
  if (tensor.is_exposed) return;
  bring_back(tensor, true);
  note_exposed(tensor);
}

void Operators::bring_back(Tracked& tensor, bool may_spill) {
  if (tensor.state != Tracked::State::away || tensor.is_exposed || tensor.calls_in_place > 0 ||
      pool_.captures().any()) {
    return;
  }
  scheduler_.unlist(tensor);
  ++tensor.calls;
  pool_.driver().attempt([&] {
    if (may_spill && !tensor.copy) scheduler_.make_room(tensor.size);
    if (tensor.copy || mover_.fetch(tensor, {0, tensor.size}, tensor.owner, may_spill)) {
      mover_.arrive(tensor);
    }
  });
  --tensor.calls;
  scheduler_.list(tensor);
}

void Operators::note_exposed(Tracked& tensor) {
  scheduler_.unlist(tensor);
  mover_.keep(tensor);
  tensor.copy.reset();
  tensor.holder.reset();
  tensor.is_exposed = true;
  inventory_.set_movable(tensor, false);
  if (const auto ready = std::exchange(tensor.ready, nullptr)) ready->host_wait();
}

}  // namespace torch_pool
