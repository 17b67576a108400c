#include "guard/recovery.h"

namespace torch_pool {
namespace {

/// Marks a thread that is running a remedy. If that runs out of memory itself, it simply fails.
class InsideRemedy {
 public:
  InsideRemedy() { inside = true; }
  InsideRemedy(const InsideRemedy&) = delete;
  InsideRemedy& operator=(const InsideRemedy&) = delete;
  ~InsideRemedy() { inside = false; }

  static inline thread_local bool inside = false;
};

}  // namespace

class Recovery::Attempt {
 public:
  Attempt(Recovery& recovery, Pool& pool, std::vector<std::weak_ptr<const OomHook>> hooks)
      : recovery_(recovery), pool_(pool), settings_(pool.settings()), hooks_(std::move(hooks)) {}

  bool operator()(const Shortage& shortage) {
    if (InsideRemedy::inside || !shortage.could_ever_fit()) return false;
    const InsideRemedy scope;
    if (run_next_hook()) return true;
    if (settings_.on_oom == OomPolicy::retry_after_free) return collect(shortage);
    if (settings_.on_oom != OomPolicy::wait_and_retry) return false;
    if (!timeout_) timeout_.emplace(recovery_.runtime_, Seconds(settings_.oom_timeout));
    return timeout_->wait();
  }

 private:
  bool run_next_hook() {
    while (next_hook_ < hooks_.size()) {
      const std::shared_ptr<const OomHook> hook = hooks_[next_hook_++].lock();
      if (!hook || (hook->overhead > 0 && hook->overhead > free_bytes())) continue;
      ++recovery_.hooks_run_;
      hook->run();
      return true;
    }
    return false;
  }

  [[nodiscard]] Bytes free_bytes() const {
    const Account account = pool_.account();
    return surplus(account.within_reach(), account.live);
  }

  bool collect(const Shortage& shortage) {
    // The collector may destroy a CUDA graph, which is forbidden while another is captured.
    if (std::exchange(collected_, true) || shortage.capturing) return false;
    recovery_.runtime_.collect_garbage();
    const Bytes freed = surplus(shortage.live, pool_.account().live);
    if (freed > 0 && !recovery_.warned_of_garbage_.exchange(true)) {
      recovery_.runtime_.warn(
          "torch_pool ran out of memory, and the garbage collector freed " + format_size(freed) +
          " of unreachable tensors. Break the reference cycles that hold them.");
    }
    return true;
  }

  Recovery& recovery_;
  Pool& pool_;
  Settings settings_;
  /// Weak, so that a hook which is removed meanwhile does not run.
  std::vector<std::weak_ptr<const OomHook>> hooks_;
  std::size_t next_hook_ = 0;
  std::optional<Deadline> timeout_;
  bool collected_ = false;
};

void Recovery::add(std::shared_ptr<const OomHook> hook) {
  const auto rank = [](const auto& each) { return std::pair{each->priority, each->estimated}; };
  const std::scoped_lock lock(mutex_);
  const auto place = std::ranges::upper_bound(hooks_, rank(hook), std::greater{}, rank);
  hooks_.insert(place, std::move(hook));
}

void Recovery::remove(const OomHook& hook) {
  const std::scoped_lock lock(mutex_);
  std::erase_if(hooks_, [&](const auto& each) { return each.get() == &hook; });
}

Remedy Recovery::begin(Pool& pool) {
  std::unique_lock lock(mutex_);
  std::vector<std::weak_ptr<const OomHook>> hooks(hooks_.begin(), hooks_.end());
  lock.unlock();
  return Attempt(*this, pool, std::move(hooks));
}

}  // namespace torch_pool
