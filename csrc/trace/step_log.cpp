#include "trace/step_log.h"

#include <algorithm>

namespace torch_pool {

std::size_t StepLog::add_call(Call call) {
  calls_.push_back(std::move(call));
  return calls_.size() - 1;
}

void StepLog::add_earlier(Address address, Bytes size) {
  open_[address] = allocations_.size();
  allocations_.push_back({.size = size});
}

bool StepLog::is_earlier(Address address) const {
  const auto found = open_.find(address);
  return found != open_.end() && allocations_[found->second].call == kNever;
}

void StepLog::allocate(Address address, Bytes size, std::size_t call, std::optional<Bytes> total) {
  // If a block is known there, a thread that is not watched has freed it.
  const Bytes others = surplus(live_.back(), close(address));
  open_[address] = allocations_.size();
  allocations_.push_back({.size = size, .call = call, .born = live_.size()});
  add_moment(total.value_or(others + size), !calls_.at(call).node.empty());
  failure_.reset();
}

void StepLog::free(Address address, bool in_backward, std::optional<Bytes> total) {
  const Bytes size = close(address);
  add_moment(total.value_or(surplus(live_.back(), size)), in_backward);
}

void StepLog::fail(Bytes size, std::size_t call) {
  failure_ = Allocation{.size = size, .call = call, .born = live_.size()};
  add_moment(live_.back(), !calls_.at(call).node.empty());
}

void StepLog::end_in_failure() {
  if (!failure_) return;
  failure_->freed = failure_->born + 1;
  peak_ = std::max(peak_, live_.at(failure_->born) += failure_->size);
  allocations_.push_back(*failure_);
  has_failed_ = true;
}

void StepLog::describe(Address address, std::size_t call, std::span<const std::int64_t> shape,
                       std::string_view dtype, std::string_view maker) {
  const auto found = open_.find(address);
  if (found == open_.end() || allocations_[found->second].call != call) return;
  Allocation& allocation = allocations_[found->second];
  allocation.shape.assign(shape.begin(), shape.end());
  allocation.dtype = dtype;
  if (allocation.maker.empty()) allocation.maker = maker;
}

Bytes StepLog::close(Address address) {
  const auto node = open_.extract(address);
  if (node.empty()) return 0;
  allocations_[node.mapped()].freed = live_.size();
  return allocations_[node.mapped()].size;
}

void StepLog::add_moment(Bytes live, bool in_backward) {
  live_.push_back(live);
  in_backward_.push_back(in_backward);
  peak_ = std::max(peak_, live);
}

}  // namespace torch_pool
