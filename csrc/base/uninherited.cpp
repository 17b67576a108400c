#include "base/uninherited.h"

#include <pthread.h>
#include <unistd.h>

#include <mutex>
#include <set>
#include <utility>

namespace torch_pool {
namespace {

struct OpenDescriptors {
  std::mutex mutex;
  std::set<int*> numbers;

  /// Never destroyed, because a process may fork while it exits.
  static OpenDescriptors& get() {
    static auto* const all = new OpenDescriptors;
    return *all;
  }

  static void close_in_child() {
    for (int* number : get().numbers) {
      if (*number >= 0) close(std::exchange(*number, -1));
    }
    get().mutex.unlock();
  }
};

}  // namespace

Uninherited::Uninherited(const std::function<int()>& open) {
  OpenDescriptors& all = OpenDescriptors::get();
  [[maybe_unused]] static const int registered = pthread_atfork(
      [] { OpenDescriptors::get().mutex.lock(); }, [] { OpenDescriptors::get().mutex.unlock(); },
      OpenDescriptors::close_in_child);
  const std::scoped_lock lock(all.mutex);
  all.numbers.insert(&number_);
  number_ = open();
}

Uninherited::~Uninherited() {
  OpenDescriptors& all = OpenDescriptors::get();
  const std::scoped_lock lock(all.mutex);
  all.numbers.erase(&number_);
  if (number_ >= 0) close(number_);
}

}  // namespace torch_pool
