#include "debug/races.h"

namespace torch_pool {

void Races::keep_latest(Uses& uses, const TensorUse& use) {
  const auto known = std::ranges::find(uses, use.stream, &TensorUse::stream);
  if (known == uses.end()) return uses.push_back(use);
  if (known->moment.count < use.moment.count) *known = use;
}

void Races::leave(Stream owner, const TensorUse& use) {
  keep_latest(left_[{owner, size_class_of(use.size)}], use);
}

std::optional<Race> Races::judge(Stream owner, const Uses& inherited, const TensorUse& first) {
  for (const TensorUse& use : inherited) {
    if (use.stream == first.stream || use.moment.count <= found_[use.stream] ||
        clocks_.comes_before(use.moment, {device_, first.stream})) {
      continue;
    }
    found_[use.stream] = use.moment.count;
    return Race{use, first, owner};
  }
  return std::nullopt;
}

}  // namespace torch_pool
