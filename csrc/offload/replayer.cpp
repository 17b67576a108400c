#include "offload/replayer.h"

#include "base/on_exit.h"

namespace torch_pool {
namespace {

thread_local const Replayer* running = nullptr;

}  // namespace

bool Replayer::is_running() const { return running == this; }

Replayer::Replay Replayer::plan(const std::vector<Tracked*>& wanted) {
  Replay replay{wanted};
  for (std::size_t next = 0; next < replay.tensors.size(); ++next) {
    const Chain& chain = *replay.tensors[next]->chain;
    for (Tracked* source : chain.sources) {
      add_once(source->chain ? replay.tensors : replay.sources, source);
    }
    for (const auto& entry : chain.entries) {
      add_once(replay.entries, entry);
      for (Tracked* user : entry->users) add_once(replay.tensors, user);
    }
  }
  // In their first order, whatever reads a value comes before what overwrites it.
  std::ranges::sort(replay.entries, {}, &TapeEntry::serial);
  for (const auto& entry : replay.entries) {
    for (const TapeEntry::Input& input : entry->inputs) ++replay.reads_left[input.value.get()];
  }
  return replay;
}

void Replayer::remake(const std::vector<Tracked*>& wanted) {
  Replay replay = plan(wanted);
  replay.held = replay.sources;
  replay.held.insert(replay.held.end(), replay.tensors.begin(), replay.tensors.end());
  for (Tracked* each : replay.held) {
    scheduler_.unlist(*each);
    ++each->calls;
  }
  const OnExit done([&] { release(replay.held); });
  for (const auto& entry : replay.entries) keep_results(*entry, run(*entry, replay), replay);
}

bool Replayer::release_finished() {
  if (!is_running()) return false;
  Replay& replay = *current_;
  const auto is_dropped = [](const Tracked* each) {
    return each->state == Tracked::State::dropped;
  };
  const auto is_read = [&](const Tracked* each) {
    return replay.reads_left[each->value.get()] > 0;
  };
  // The program may have freed a source, whose memory then goes with its last dependent.
  const auto would_be_lost = [&](const Tracked* source) {
    return is_read(source) && std::ranges::none_of(source->dependents, is_dropped);
  };
  const auto is_finished = [&](Tracked* each) {
    return !is_dropped(each) && !is_read(each) && !has(replay.wanted, each) &&
           !(each->chain && std::ranges::any_of(each->chain->sources, would_be_lost));
  };
  std::vector<Tracked*> finished;
  std::ranges::copy_if(replay.held, std::back_inserter(finished), is_finished);
  std::erase_if(replay.held, [&](Tracked* each) { return has(finished, each); });
  release(finished);
  return !finished.empty();
}

void Replayer::release(const std::vector<Tracked*>& tensors) {
  for (Tracked* each : tensors) {
    if (each->state != Tracked::State::dropped) dropper_.let_go(*each);
    --each->calls;
  }
  scheduler_.note_dependents(tensors);
}

std::vector<OwnedBlock> Replayer::run(const TapeEntry& entry, Replay& replay) {
  if (!mover_.can_order(entry.stream)) {
    throw std::runtime_error("torch_pool cannot recompute a tensor on a stream that is capturing");
  }
  Call call{.name = "a recomputed operator", .stream = entry.stream, .all_bytes = entry.all_bytes};
  const OnExit done([&] { access_.finish(call); });
  std::vector<Address> addresses;
  for (const TapeEntry::Input& input : entry.inputs) {
    const auto made = replay.temporaries.find(input.value.get());
    if (!input.value || made != replay.temporaries.end()) {
      addresses.push_back(input.value ? from_pointer<Address>(made->second.get()) : Address{});
      continue;
    }
    Tracked& source = *input.value->tensor;
    Operand& operand = call.operands.emplace_back(Operand{
        .part = input.part, .may_be_copy = input.may_be_copy, .tracked = inventory_.entry(source)});
    ++source.calls;
    access_.prepare(call, operand, true);
    mover_.note_replay(source, entry.stream);
    addresses.push_back(operand.copy ? operand.substitute : source.address);
  }
  meter_.step().time_recomputing += costs_.of(entry.work);
  running = this;
  current_ = &replay;
  const OnExit stopped([] { running = nullptr; });
  return entry.recipe->run(addresses);
}

void Replayer::keep_results(const TapeEntry& entry, std::vector<OwnedBlock> results,
                            Replay& replay) {
  for (const TapeEntry::Input& input : entry.inputs) {
    const bool is_last = --replay.reads_left[input.value.get()] == 0;
    const auto made = replay.temporaries.find(input.value.get());
    if (made == replay.temporaries.end()) continue;
    if (input.is_written) results.front() = std::move(made->second);
    if (!is_last) continue;
    replay.temporaries.erase(made);
    replay.taken -= input.value->size;
  }
  for (std::size_t at = 0; at < results.size(); ++at) {
    const std::shared_ptr<Value> value = entry.outputs[at].lock();
    if (!value) continue;
    TP_CHECK(results[at] != nullptr, "an operator did not return a new tensor the second time");
    if (has(replay.tensors, value->tensor)) {
      hand_over(*value->tensor, std::move(results[at]));
    } else if (replay.reads_left[value.get()] > 0 && !has(replay.sources, value->tensor)) {
      replay.temporaries.emplace(value.get(), std::move(results[at]));
    } else {
      continue;
    }
    dropper_.note_burst((replay.taken += value->size) + entry.all_bytes);
  }
}

void Replayer::hand_over(Tracked& tensor, OwnedBlock block) {
  if (tensor.state != Tracked::State::dropped) return;
  block = mover_.in_main_pool(std::move(block), tensor.size, tensor.owner);
  const std::shared_ptr<Event> ready = mover_.end_of(tensor.owner);
  const auto address = from_pointer<Address>(block.get());
  TP_CHECK(tensor.holder->move_to(address), "a dropped tensor has lost its mark");
  std::ignore = block.release();
  inventory_.note_move(tensor, address, Tracked::State::in_block);
  tensor.ready = ready;
  tensor.streams.assign(1, tensor.owner);
  tensor.remade = forecast_.now();
  meter_.step().recomputed += tensor.size;
  meter_.step().spilled += tensor.demoted;
}

}  // namespace torch_pool
