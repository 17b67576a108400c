#include "offload/tape.h"

namespace torch_pool {
namespace {

bool is_there(const Value& value, bool asks_holder) {
  const Tracked* source = value.tensor;
  return source != nullptr && (!asks_holder || source->calls > 0 || source->holder->is_marked());
}

template <typename Test>
std::optional<Chain> walk(const Tracked& tensor, const Test& is_source) {
  Chain chain{{tensor.value->entry}, {}};
  for (std::size_t next = 0; next < chain.entries.size(); ++next) {
    const TapeEntry& entry = *chain.entries[next];
    if (entry.stream != tensor.owner || next == kRecompute.longest_chain) return std::nullopt;
    for (const TapeEntry::Input& input : entry.inputs) {
      if (!input.value) continue;
      if (is_source(*input.value)) {
        add_once(chain.sources, input.value->tensor);
      } else if (input.value->entry) {
        add_once(chain.entries, input.value->entry);
      } else {
        return std::nullopt;
      }
    }
  }
  return chain;
}

}  // namespace

std::shared_ptr<Value> Tape::value_of(Tracked& tensor) {
  if (tensor.is_exposed || !tensor.holder) return nullptr;
  if (!tensor.value) tensor.value = std::make_shared<Value>(Value{tensor.size, &tensor});
  return tensor.value;
}

void Tape::end_value(Tracked& tensor) {
  if (const auto value = std::exchange(tensor.value, nullptr)) value->tensor = nullptr;
}

void Tape::record(Call& call, std::span<const Operand> results) {
  const auto entry = std::make_shared<TapeEntry>(TapeEntry{.serial = ++serials_,
                                                           .recipe = std::move(call.recipe),
                                                           .stream = call.stream,
                                                           .work = call.work,
                                                           .all_bytes = call.all_bytes});
  for (const Operand& operand : call.operands) {
    const bool is_blank = operand.is_written && entry->recipe->overwrites_all();
    const std::shared_ptr<Value> value = is_blank ? nullptr : operand.value;
    if (!value && !is_blank) return;
    if (value && value->entry) entry->depth = std::max(entry->depth, value->entry->depth + 1);
    entry->inputs.push_back({value, operand.part, operand.may_be_copy, operand.is_written});
  }
  if (entry->depth > kRecompute.deepest_tape) return;
  for (const Operand& result : results) {
    const std::shared_ptr<Value> value = result.tracked ? value_of(*result.tracked) : nullptr;
    entry->outputs.emplace_back(value);
    if (!value) continue;
    value->entry = entry;
    value->needs_gradients = call.needs_gradients;
    if (value->needs_gradients) result.tracked->holder->note_view(result.view);
  }
}

std::optional<Chain> Tape::chain_to(const Tracked& tensor, bool asks_holders) {
  if (!has_made(tensor)) return std::nullopt;
  // One that is about to be freed would have to stay, and take the room that this one leaves.
  std::optional<Chain> chain = walk(tensor, [&](const Value& value) {
    return is_there(value, asks_holders) &&
           (!value.entry || !value.tensor->next || value.tensor->is_used_again());
  });
  return chain ? chain : shortest_chain_to(tensor, asks_holders);
}

std::optional<Chain> Tape::shortest_chain_to(const Tracked& tensor, bool asks_holders) {
  if (!has_made(tensor)) return std::nullopt;
  return walk(tensor, [&](const Value& value) { return is_there(value, asks_holders); });
}

void Tape::note_direction(bool is_backward) {
  if (!std::exchange(is_backward_, is_backward) || is_backward) return;
  std::ranges::rotate(pass_ends_, std::prev(pass_ends_.end()));
  pass_ends_.front() = forecast_.now();
}

void Tape::shorten() {
  const Forecast::Tick two_steps_ago = surplus(forecast_.now(), 2 * forecast_.step_length());
  for (const auto& [address, tensor] : inventory_.all()) {
    if (!tensor->value || tensor->chain) continue;
    // In a recurrent network, each of the forecast's steps may be a small part of one pass.
    const Forecast::Tick oldest =
        tensor->value->needs_gradients ? pass_ends_.back() : two_steps_ago;
    if (tensor->last < oldest || tensor->is_lasting) tensor->value->entry.reset();
  }
}

bool Tape::clear() {
  bool has_forgotten = false;
  for (const auto& [address, tensor] : inventory_.all()) {
    if (!tensor->value || tensor->chain || !tensor->value->entry) continue;
    tensor->value->entry.reset();
    has_forgotten = true;
  }
  return has_forgotten;
}

}  // namespace torch_pool
