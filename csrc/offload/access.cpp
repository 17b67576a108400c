#include "offload/access.h"

namespace torch_pool {

bool Access::wants_copy(const Call& call, const Operand& operand) {
  const Bytes others = surplus(call.all_bytes, operand.part.size);
  return !operand.is_in_list && (others * kOffload.size_per_other_operands >= operand.part.size ||
                                 others >= kOffload.large_other_operands);
}

// A copy keeps the alignment of its source, by which libraries choose their kernels.
Part Access::part_of(const Operand& operand) {
  const Bytes start = round_down(operand.part.offset, kAlignment);
  const Bytes end = round_up(operand.part.offset + operand.part.size, kAlignment);
  return {start, std::min(end, operand.tracked->size) - start};
}

void Access::prepare(Call& call, Operand& operand, bool may_copy) {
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

  const Part part = part_of(operand);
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

bool Access::fetch_now(Tracked& tensor, Part part, Stream stream) {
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

void Access::finish(Call& call) {
  for (Operand& operand : std::exchange(call.operands, {})) {
    if (!operand.tracked) continue;
    Tracked& tensor = *operand.tracked;
    --tensor.calls;
    if (operand.is_in_place && --tensor.calls_in_place == 0 && tensor.holder) tensor.holder->mark();
    const bool is_used_soon = tensor.next && tensor.next->wants_copy &&
                              tensor.due() < forecast_.now() + OffloadTuning::kShortGap;
    if (operand.copy && !is_used_soon) tensor.copy.reset();
    scheduler_.list(tensor);
  }
  meter_.stop(std::move(call.began), call.stream, Meter::Cost::in_place);
  if (call.host_bytes > 0) meter_.count_in_place(call.name, call.host_bytes);
}

void Access::bring_back(Tracked& tensor, bool may_spill) {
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

}  // namespace torch_pool
