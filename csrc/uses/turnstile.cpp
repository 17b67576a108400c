#include "uses/turnstile.h"

#include <atomic>
#include <mutex>

#include "base/on_exit.h"
#include "pool/pool.h"

namespace torch_pool::turnstile {
namespace {

struct TurnstileTuning {
  /// An operator that takes longer is probably waiting for something, perhaps for the caller.
  std::chrono::seconds patience{1};
  std::chrono::microseconds nap{50};
  /// A thread that fills the device's queue again more often than this is at work.
  int most_waits = 3;
};
constexpr TurnstileTuning kTurnstile;

std::atomic<int> threads_inside{0};
std::atomic<bool> is_closed{false};
std::mutex closing;  // Held for as long as it is closed.
thread_local int depth = 0;

bool try_to_enter() {
  ++threads_inside;
  if (!is_closed) return true;
  --threads_inside;
  return false;
}

void enter() {
  const std::scoped_lock open(closing);
  ++threads_inside;
}

bool has_queued_work(Driver& driver) {
  return std::ranges::any_of(driver.lasting_streams(), [&](Stream stream) {
    return !driver.is_capturing(stream) && !driver.is_idle(stream);
  });
}

/// A thread may be asleep only because the device's queue is full, or because it waits for a result
/// in the middle of a call. It goes on as the queue drains. So sleep counts once the device is
/// idle.
bool others_stay_asleep(const Runtime& runtime, Pool& pool) {
  for (int waits = 0; waits < kTurnstile.most_waits; ++waits) {
    pool.driver().attempt([&] { pool.wait_for_devices(); });
    if (!runtime.while_others_sleep([] {}, false)) return false;
    bool has_work = false;  // If the driver fails, the swap will say so.
    pool.driver().attempt([&] { has_work = has_queued_work(pool.driver()); });
    if (!has_work) return true;
  }
  return false;
}

}  // namespace

Inside::Inside(const Runtime& runtime) {
  if (depth == 0 && !try_to_enter()) runtime.let_others_run(enter);
  ++depth;
}

Inside::~Inside() {
  if (--depth == 0) --threads_inside;
}

void stand_aside(const Runtime& runtime, const std::function<void()>& wait) {
  runtime.let_others_run([&] {
    const int before = std::exchange(depth, 0);
    if (before == 0) return wait();
    --threads_inside;
    const OnExit come_back([&] {
      enter();
      depth = before;
    });
    wait();
  });
}

bool alone(const Runtime& runtime, Pool& pool, const std::function<void()>& step, bool insists) {
  bool result = false;
  stand_aside(runtime, [&] {
    const std::scoped_lock closed(closing);
    is_closed = true;
    const OnExit open([] { is_closed = false; });
    const Instant end = Instant::clock::now() + kTurnstile.patience;
    while (threads_inside > 0 && Instant::clock::now() < end) {
      std::this_thread::sleep_for(kTurnstile.nap);
    }
    const auto step_if_still = [&] {
      result = others_stay_asleep(runtime, pool) || insists;
      if (result) step();
    };
    if (threads_inside == 0) runtime.while_others_sleep(step_if_still, insists);
  });
  return result;
}

}  // namespace torch_pool::turnstile
