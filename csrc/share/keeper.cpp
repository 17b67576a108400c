#include "share/keeper.h"

#include <fcntl.h>

#include <thread>

#include "share/fork_barrier.h"
#include "share/messages.h"

namespace torch_pool {
namespace {

constexpr std::chrono::microseconds kTimeToAskAgain{200};

}  // namespace

void Keeper::keep(Exports& exports, std::span<const SharedPage> pages) {
  if (not_kept(pages).empty()) return;
  runtime_.run_wait([&] {
    const std::scoped_lock lock(asking_);
    const std::vector<SharedPage> missing = not_kept(pages);
    for (std::span rest(missing); !rest.empty();) {
      const auto some = rest.first(std::min(rest.size(), Channel::kMostDescriptors));
      hand_over(exports, some);
      rest = rest.subspan(some.size());
    }
  });
}

std::vector<SharedPage> Keeper::not_kept(std::span<const SharedPage> pages) {
  std::vector<SharedPage> missing;
  const std::scoped_lock lock(mutex_);
  std::ranges::copy_if(pages, std::back_inserter(missing),
                       [&](const SharedPage& page) { return !kept_.contains(page.name); });
  return missing;
}

void Keeper::hand_over(Exports& exports, std::span<const SharedPage> pages) {
  {
    const auto no_forks = hold_off_forks();
    std::vector<Descriptor> descriptors;
    for (const SharedPage& page : pages) {
      fcntl(descriptors.emplace_back(exports.descriptor_of(page)).get(), F_SETFD, FD_CLOEXEC);
    }
    process_.channel.send(message(Say::keep, pages), descriptors);
  }
  process_.channel.await_answer();
  if (process_.channel.receive().front() == 0) {
    throw Error("cannot share the tensor: each shared page is an open file; raise `ulimit -Hn`");
  }
  const std::scoped_lock lock(mutex_);
  for (const SharedPage& page : pages) kept_.insert(page.name);
}

void Keeper::recall(std::span<const PageName> pages) {
  if (pages.empty()) return;
  std::unique_lock lock(mutex_);
  for (const PageName page : pages) {
    if (kept_.erase(page) > 0) released_.push_back(page);
  }
  lock.unlock();
  ++recalls_;
  send_released();
}

bool Keeper::send_released() {
  const std::scoped_lock lock(mutex_);
  try {
    while (!released_.empty() && process_.channel.is_writable()) {
      Channel::Words words = message(Say::drop);
      for (; !released_.empty() && words.size() < Channel::kMostWords; released_.pop_back()) {
        words.push_back(static_cast<std::uint64_t>(released_.back()));
      }
      process_.channel.send(words);
    }
  } catch (const Error&) {
    released_.clear();  // It has exited, and its receivers let go of everything.
  }
  return released_.empty();
}

void Keeper::wait() {
  const std::uint64_t recalls = recalls_;
  if (waited_for_ >= recalls) return;
  runtime_.run_wait([&] {
    try {
      for (;; std::this_thread::sleep_for(kTimeToAskAgain)) {
        const bool has_sent_all = send_released();
        if (ask(message(Say::is_recalling)).front() == 0 && has_sent_all) break;
      }
      waited_for_ = recalls;
    } catch (const Error&) {
      dismiss();
    }
  });
}

std::vector<SentShare> Keeper::done_with(std::span<const SentShare> shares) {
  constexpr std::size_t kSharesPerQuestion = (Channel::kMostWords - 1) / 3;
  std::vector<SentShare> done;
  runtime_.run_wait([&] {
    try {
      while (!shares.empty()) {
        const auto some = shares.first(std::min(shares.size(), kSharesPerQuestion));
        shares = shares.subspan(some.size());
        Channel::Words question = message(Say::which_are_done);
        for (const SentShare& share : some) {
          question.insert(question.end(), {raw(share.block), share.serial, to_word(share.sent_at)});
        }
        const Channel::Words answers = ask(question);
        for (std::size_t at = 0; at < some.size(); ++at) {
          if (answers.at(at) != 0) done.push_back(some[at]);
        }
      }
    } catch (const Error&) {
      dismiss();
    }
  });
  return done;
}

Channel::Words Keeper::ask(const Channel::Words& question) {
  const std::scoped_lock lock(asking_);
  process_.channel.send(question);
  process_.channel.await_answer();
  return process_.channel.receive();
}

}  // namespace torch_pool
