#include "share/sender.h"

#include "base/on_exit.h"
#include "base/process.h"
#include "share/fork_barrier.h"
#include "share/messages.h"

namespace torch_pool {
namespace {

constexpr std::chrono::milliseconds kTimeToTidyAgain{100};
constexpr std::chrono::milliseconds kForever{-1};
/// From this size on, the stock allocator gives a tensor a segment of its own.
constexpr Bytes kOwnSegment = 10 * kMiB;

Channel connect_to(const std::string& socket) {
  std::optional<Channel> channel = Channel::connect(socket);
  if (!channel) throw Channel::HungUp();
  return std::move(*channel);
}

}  // namespace

Sender::Sender(Pool& pool, const ShareRuntime& runtime, const std::string& socket)
    : pool_(pool), runtime_(runtime), requests_(connect_to(socket)), notes_(connect_to(socket)) {
  notes_.send(message(Say::hello, {static_cast<std::uint64_t>(getpid())}));
  thread_ = std::thread([this] { hear_recalls(); });
}

void Sender::stop() {
  if (is_stopping_.exchange(true)) return;
  notes_.hang_up();
  thread_.join();
}

Mirror::View Sender::open(const ShareHandle& handle) {
  Mirror::View view;
  bool is_mapped = false;
  try {
    run_note([&] {
      std::unique_lock lock(mutex_);
      view = mirror_.open(handle.pages);
      lock.unlock();
      const std::uint64_t now = to_word(std::chrono::steady_clock::now());
      notes_.send(message(Say::open, {raw(handle.block), handle.serial, now}));
      lock.lock();
      is_mapped = mirror_.map_known(view, handle.pages).empty();
    });
    if (!is_mapped) runtime_.run_wait([&] { fetch_and_map(view, handle.pages); });
  } catch (const Error&) {
    if (view.window != nullptr) close(view, handle.serial);
    throw;
  }
  return view;
}

void Sender::run_note(const std::function<void()>& step) {
  fetches_ == 0 && notes_.is_writable() ? step() : runtime_.run_wait(step);
}

void Sender::fetch_and_map(const Mirror::View& view, std::span<const SharedPage> pages) {
  ++fetches_;
  const OnExit end([&] { --fetches_; });
  const std::scoped_lock lock(mutex_);
  const std::vector<SharedPage> missing = mirror_.map_known(view, pages);
  for (std::span rest(missing); !rest.empty();) {
    const auto some = rest.first(std::min(rest.size(), Channel::kMostDescriptors));
    fetch(some);
    rest = rest.subspan(some.size());
  }
  TP_CHECK(mirror_.map_known(view, missing).empty(), "a fetched page is missing");
}

void Sender::fetch(std::span<const SharedPage> pages) {
  notes_.send(message(Say::hold, pages));
  requests_.send(message(Say::fetch, pages));
  try {
    requests_.await_answer();
  } catch (const Error&) {
    notes_.hang_up();  // The next tensor connects anew.
    throw;
  }
  const auto no_forks = hold_off_forks();
  std::vector<Descriptor> descriptors;
  if (requests_.receive(&descriptors).front() == 0 || descriptors.size() != pages.size()) {
    throw Error("the sending process has freed the tensor");
  }
  for (std::size_t at = 0; at < pages.size(); ++at) mirror_.import(pages[at], descriptors[at]);
}

// PyTorch waits for the current stream before it tells the sender that a tensor is done with. The
// stock allocator also waits for the whole device as it closes a segment, and programs may rely on
// that. So this does too, wherever a segment is sure to close there.
void Sender::close(const Mirror::View& view, std::uint64_t serial) {
  run_note([&] {
    std::unique_lock lock(mutex_);
    mirror_.close(view);
    const bool closes_segment = view.in_sender.size >= kOwnSegment || mirror_.open_views() == 0;
    lock.unlock();
    if (closes_segment) wait_for_device();
    try {
      notes_.send(message(Say::close, {serial}));
    } catch (const Error&) {
      notes_.hang_up();
    }
    tidy();
  });
}

bool Sender::tidy() {
  if (const std::scoped_lock lock(mutex_); mirror_.tidy()) return true;
  wait_for_device();
  const std::scoped_lock lock(mutex_);
  return mirror_.tidy();
}

bool Sender::is_empty() {
  const std::scoped_lock lock(mutex_);
  return mirror_.is_empty();
}

/// Does nothing during a capture.
void Sender::wait_for_device() {
  std::unique_lock lock(mutex_);
  const std::uint64_t closes = mirror_.closes();
  lock.unlock();
  bool has_waited = false;
  pool_.driver().attempt([&] { has_waited = pool_.synchronize(); });
  lock.lock();
  if (has_waited) mirror_.note_wait(closes);
}

void Sender::hear_recalls() {
  block_signals_on_this_thread();
  try {
    for (;;) {
      std::ignore = notes_.is_readable(kForever);
      const Channel::Words words = notes_.receive();
      std::set<PageName> names;
      for (const std::uint64_t word : words) names.insert(PageName{word});
      std::unique_lock lock(mutex_);
      mirror_.recall(names);
      lock.unlock();
      bool is_tidy = tidy();
      notes_.send(message(Say::let_go));
      while (!is_tidy && !notes_.is_readable(kTimeToTidyAgain)) is_tidy = tidy();
    }
  } catch (const Error&) {
    has_hung_up_ = true;
    notes_.hang_up();
  }
  if (is_stopping_) return;
  std::unique_lock lock(mutex_);
  mirror_.recall_all();
  lock.unlock();
  while (!is_stopping_ && !tidy()) std::this_thread::sleep_for(kTimeToTidyAgain);
}

}  // namespace torch_pool
