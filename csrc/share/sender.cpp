#include "share/sender.h"

#include "base/process.h"

namespace torch_pool {
namespace {

constexpr Channel::Patience kSenderPatience = std::chrono::seconds(60);
constexpr Channel::Patience kTimeToTidyAgain{100};
/// From this size on, the stock allocator gives a tensor a segment of its own.
constexpr Bytes kOwnSegment = 10 * kMiB;

Channel connect_to(const std::string& socket) {
  std::optional<Channel> channel = Channel::connect(socket, kSenderPatience);
  if (!channel) {
    throw Error("the sending process has exited; it must outlive the receiver's use of the tensor");
  }
  return std::move(*channel);
}

}  // namespace

Sender::Sender(Pool& pool, const std::string& socket)
    : pool_(pool), requests_(connect_to(socket)), recalls_(connect_to(socket)) {
  recalls_.send(PageRequest{PageRequest::Kind::subscribe});
  recalls_.receive<std::byte>();
  thread_ = std::thread([this] { hear_recalls(); });
}

void Sender::stop() {
  if (is_stopping_.exchange(true)) return;
  recalls_.hang_up();
  thread_.join();
}

Mirror::View Sender::open(const ShareHandle& handle) {
  std::unique_lock lock(mutex_);
  const std::vector<SharedPage> pages = pages_of(handle);
  const Mirror::View view = mirror_.open(pages);
  try {
    import_missing(handle, view, pages);
  } catch (const Error&) {
    lock.unlock();
    close(view);
    throw;
  }
  return view;
}

Sender::Answer Sender::ask(const ShareHandle& handle, Bytes offset, const PageChoice& choice) {
  Answer answer;
  try {
    requests_.send(PageRequest{PageRequest::Kind::pages, handle.device, handle.block, handle.serial,
                               offset, choice});
    answer.reply = requests_.receive<PageReply>(&answer.descriptors);
  } catch (const Error&) {
    // A late answer would be taken for the next one.
    has_hung_up_ = true;
    requests_.hang_up();
    recalls_.hang_up();
    throw;
  }
  answer.reply.error.back() = '\0';
  if (answer.reply.count == 0) throw Error(answer.reply.error.data());
  if (answer.reply.count > kPagesPerReply || answer.descriptors.size() != choice.count()) {
    throw Error("the sender's answer is damaged");
  }
  return answer;
}

std::vector<SharedPage> Sender::pages_of(const ShareHandle& handle) {
  std::vector<SharedPage> pages;
  Bytes offset = 0;
  do {
    const PageReply reply = ask(handle, offset).reply;
    for (const SharedPage& page : std::span(reply.pages).first(reply.count)) {
      if (page.home.size == 0 || page.home.size > handle.size - offset ||
          (!pages.empty() && page.home.start != pages.back().home.end())) {
        throw Error("the sender's pages do not fit");
      }
      pages.push_back(page);
      offset += page.home.size;
    }
  } while (offset < handle.size);
  return pages;
}

void Sender::import_missing(const ShareHandle& handle, const Mirror::View& view,
                            std::span<const SharedPage> pages) {
  while (!pages.empty()) {
    const std::span<const SharedPage> some = pages.first(std::min(pages.size(), kPagesPerReply));
    pages = pages.subspan(some.size());
    PageChoice missing;
    for (std::size_t at = 0; at < some.size(); ++at) missing[at] = !Mirror::has(view, some[at]);
    if (missing.none()) continue;
    const Answer answer = ask(handle, some.front().home.start - view.in_sender.start, missing);
    auto descriptor = answer.descriptors.begin();
    for (std::size_t at = 0; at < some.size(); ++at) {
      if (missing[at]) mirror_.import(view, some[at], *descriptor++);
    }
  }
}

// PyTorch waits for the current stream before it tells the sender that a tensor is done with. The
// stock allocator also waits for the whole device as it closes a segment, and programs may rely on
// that. So this does too, wherever a segment is sure to close there.
void Sender::close(const Mirror::View& view) {
  std::unique_lock lock(mutex_);
  mirror_.close(view);
  const bool would_close_segment = view.in_sender.size >= kOwnSegment || mirror_.open_views() == 0;
  lock.unlock();
  if (would_close_segment) wait_for_device();
  tidy();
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
      const auto recall = recalls_.receive_whenever<Recall>();
      const auto names = std::span(recall.pages).first(std::min(recall.count, recall.pages.size()));
      std::unique_lock lock(mutex_);
      const bool is_used = recall.only_asks && mirror_.uses_any(names);
      if (!recall.only_asks) mirror_.recall(names);
      lock.unlock();
      bool is_tidy = tidy();
      recalls_.send(is_used ? std::byte{1} : std::byte{});
      while (!is_tidy && !recalls_.is_readable(kTimeToTidyAgain)) is_tidy = tidy();
    }
  } catch (const Error&) {
    has_hung_up_ = true;
  }
  if (is_stopping_) return;
  std::unique_lock lock(mutex_);
  mirror_.recall_all();
  lock.unlock();
  while (!is_stopping_ && !tidy()) std::this_thread::sleep_for(kTimeToTidyAgain);
}

}  // namespace torch_pool
