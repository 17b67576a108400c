#include "guard/pressure.h"

namespace torch_pool {
namespace {

/// A listener that falls this far behind loses the oldest changes.
constexpr std::size_t kMostUnheard = 4096;

}  // namespace

PressureScale::PressureScale(const Account& account) {
  const Bytes limit = account.most();
  const Bytes under_one_page = std::min((2 * kMiB) - 1, limit / 20);
  const auto with_free = [&](Bytes free) { return surplus(account.within_reach(), free); };
  starts_ = {0,
             with_free(limit * 3 / 10),
             with_free(limit / 10),
             with_free(limit / 20),
             with_free(under_one_page),
             kUnlimited};
}

Pressure PressureScale::level(Bytes used) const {
  return static_cast<Pressure>(std::ranges::upper_bound(starts_, used) - starts_.begin() - 1);
}

Band PressureScale::band(Pressure level) const {
  const auto index = static_cast<std::size_t>(level);
  return {starts_.at(index), starts_.at(index + 1)};
}

void PressureChanges::open(Pressure level) {
  const std::scoped_lock lock(mutex_);
  latest_ = level;
  unheard_.clear();
}

void PressureChanges::close() {
  const std::scoped_lock lock(mutex_);
  latest_.reset();
  changed_.notify_all();
}

bool PressureChanges::is_open() {
  const std::scoped_lock lock(mutex_);
  return latest_.has_value();
}

void PressureChanges::note(Pressure level) {
  const std::scoped_lock lock(mutex_);
  if (!latest_ || latest_ == level) return;
  latest_ = level;
  if (unheard_.size() == kMostUnheard) unheard_.pop_front();
  unheard_.push_back(level);
  changed_.notify_one();
}

std::optional<Pressure> PressureChanges::next() {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return !latest_ || !unheard_.empty(); });
  if (!latest_) return std::nullopt;
  const Pressure level = unheard_.front();
  unheard_.pop_front();
  return level;
}

}  // namespace torch_pool
