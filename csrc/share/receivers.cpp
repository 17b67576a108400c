#include "share/receivers.h"

#include "share/messages.h"

namespace torch_pool {
namespace {

constexpr Channel::Patience kTimeToLetGo = std::chrono::seconds(2);

}  // namespace

template <typename Talk>
void Receivers::on_each_line(const Talk& talk) {
  const std::scoped_lock lock(mutex_);
  std::erase_if(lines_, [&](Line& line) {
    try {
      talk(line);
      return false;
    } catch (const Error&) {
      return true;
    }
  });
}

void Receivers::add(Channel channel) {
  // A line that owes no answer has something to read only if its receiver has gone.
  on_each_line([](Line& line) {
    if (line.unanswered == 0 && line.channel.is_readable()) line.channel.receive<std::byte>();
  });
  const std::scoped_lock lock(mutex_);
  channel.send(std::byte{});
  lines_.push_back({std::move(channel)});
}

void Receivers::recall(std::span<const PageName> pages) {
  while (!pages.empty()) {
    Recall recall;
    recall.count = std::min(pages.size(), recall.pages.size());
    std::ranges::copy(pages.first(recall.count), recall.pages.begin());
    pages = pages.subspan(recall.count);
    on_each_line([&](Line& line) {
      for (; line.channel.is_readable(); --line.unanswered) line.channel.receive<std::byte>();
      line.channel.send(recall);
      ++line.unanswered;
    });
  }
}

void Receivers::wait() {
  on_each_line([](Line& line) {
    for (; line.unanswered > 0; --line.unanswered) {
      if (!line.channel.is_readable(kTimeToLetGo)) throw Error("the receiver does not answer");
      line.channel.receive<std::byte>();
    }
  });
}

void Receivers::try_clear() {
  if (const std::unique_lock lock(mutex_, std::try_to_lock); lock) lines_.clear();
}

}  // namespace torch_pool
