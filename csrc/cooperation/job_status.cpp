#include "cooperation/job_status.h"

#include <unistd.h>

#include <bit>
#include <fstream>

namespace torch_pool {
namespace {

static_assert(std::has_unique_object_representations_v<JobStatus>, "a status has no padding");

std::uint64_t checksum_of(const JobStatus& status) {
  const auto words = std::bit_cast<std::array<std::uint64_t, sizeof(JobStatus) / 8>>(status);
  std::uint64_t sum = 0;
  for (std::size_t at = 2; at < words.size(); ++at) sum += words[at] * ((2 * at) + 1);
  return sum;
}

}  // namespace

bool JobStatus::answers(Instant now) const {
  return std::chrono::abs(now - written) < kCooperation.longest_silence;
}

std::string JobStatus::short_command() const {
  constexpr std::size_t kLongest = 60;
  std::string text(command.data(), command.size());
  text.erase(text.find_last_not_of('\0') + 1);
  if (text.size() > kLongest) text.replace(kLongest - 3, std::string::npos, "...");
  std::ranges::replace(text, '\0', ' ');
  std::ranges::replace_if(text, [](char each) { return each < ' ' || each > '~'; }, '?');
  return text;
}

void JobStatus::seal() { checksum = checksum_of(*this); }

bool JobStatus::is_sound() const {
  // Within these bounds, no sum or difference of the figures can overflow.
  constexpr Bytes kLargest = Bytes{1} << 52U;
  const auto is_a_time = [](Instant time) { return time >= Instant{} && time < Instant::max(); };
  return version == kVersion && checksum == checksum_of(*this) && phase <= Phase::waiting &&
         ask <= Ask::last_call &&
         std::max({held, live, reserved, claim, guess, keeps, releasable, movable}) < kLargest &&
         is_a_time(written) && is_a_time(ticket) && is_a_time(active) && is_a_time(released);
}

JobStatus status_of_this_process() {
  JobStatus status;
  status.process = static_cast<std::uint64_t>(getpid());
  std::ifstream("/proc/self/cmdline").read(status.command.data(), std::ssize(status.command));
  return status;
}

}  // namespace torch_pool
