#include "neighbours/card.h"

#include <unistd.h>

#include <bit>
#include <fstream>

namespace torch_pool {
namespace {

static_assert(std::has_unique_object_representations_v<Card>, "a card has no padding");

/// A job writes its card several times a second, whatever else it is doing.
constexpr std::chrono::seconds kLongestSilence{3};

std::uint64_t checksum_of(const Card& card) {
  const auto words = std::bit_cast<std::array<std::uint64_t, sizeof(Card) / 8>>(card);
  std::uint64_t sum = 0;
  for (std::size_t at = 2; at < words.size(); ++at) sum += words[at] * ((2 * at) + 1);
  return sum;
}

}  // namespace

bool Card::answers(Instant now) const { return std::chrono::abs(now - written) < kLongestSilence; }

std::string Card::short_command() const {
  constexpr std::size_t kLongest = 60;
  std::string text(command.data(), command.size());
  text.erase(text.find_last_not_of('\0') + 1);
  if (text.size() > kLongest) text.replace(kLongest - 3, std::string::npos, "...");
  std::ranges::replace(text, '\0', ' ');
  std::ranges::replace_if(text, [](char each) { return each < ' ' || each > '~'; }, '?');
  return text;
}

void Card::seal() { checksum = checksum_of(*this); }

bool Card::is_sound() const {
  // Within these bounds, no sum or difference of the figures can overflow.
  constexpr Bytes kLargest = Bytes{1} << 52U;
  const auto is_a_time = [](Instant time) { return time >= Instant{} && time < Instant::max(); };
  return version == kVersion && checksum == checksum_of(*this) && phase <= Phase::waiting &&
         plea <= Plea::last_call &&
         std::max({held, live, reserved, claim, guess, keeps, lendable, movable}) < kLargest &&
         is_a_time(written) && is_a_time(ticket) && is_a_time(active) && is_a_time(lent);
}

Card card_of_this_process() {
  Card card;
  card.process = static_cast<std::uint64_t>(getpid());
  std::ifstream("/proc/self/cmdline").read(card.command.data(), std::ssize(card.command));
  return card;
}

}  // namespace torch_pool
