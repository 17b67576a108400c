#include "share/receivers.h"

#include "share/messages.h"

namespace torch_pool {
namespace {

constexpr Channel::Patience kTimeToLetGo = std::chrono::seconds(2);

std::vector<Recall> messages_for(std::span<const PageName> pages, bool only_asks) {
  std::vector<Recall> messages;
  for (; !pages.empty(); pages = pages.subspan(messages.back().count)) {
    Recall& recall = messages.emplace_back(Recall{only_asks});
    recall.count = std::min(pages.size(), recall.pages.size());
    std::ranges::copy(pages.first(recall.count), recall.pages.begin());
  }
  return messages;
}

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
  for (const Recall& recall : messages_for(pages, false)) {
    on_each_line([&](Line& line) {
      for (; line.channel.is_readable(); --line.unanswered) line.channel.receive<std::byte>();
      line.channel.send(recall);
      ++line.unanswered;
    });
  }
}

void Receivers::wait() {
  on_each_line([&](Line& line) { hear(line); });
}

bool Receivers::may_use(std::span<const PageName> pages) {
  bool is_used = false;
  for (const Recall& question : messages_for(pages, true)) {
    on_each_line([&](Line& line) {
      hear(line);
      line.channel.send(question);
      ++line.unanswered;
      is_used = hear(line) || is_used;
    });
  }
  return is_used || copy_under(mutex_, has_lost_track_);
}

bool Receivers::hear(Line& line) {
  bool is_used = false;
  for (; line.unanswered > 0; --line.unanswered) {
    if (!line.channel.is_readable(kTimeToLetGo)) {
      has_lost_track_ = true;
      throw Error("the receiver does not answer");
    }
    is_used = line.channel.receive<std::byte>() != std::byte{} || is_used;
  }
  return is_used;
}

void Receivers::try_clear() {
  if (const std::unique_lock lock(mutex_, std::try_to_lock); lock) lines_.clear();
}

}  // namespace torch_pool
