#include "pool/out_of_memory.h"

#include <ranges>

namespace torch_pool {
namespace {

constexpr Bytes kExbibyte = Bytes{1} << 60U;
constexpr Bytes kSmallestPage = 2 * kMiB;

Bytes stranded(const Shortage& s) {
  return surplus(s.backed(), s.used() + s.private_free + s.idle);
}
Bytes outside(const Shortage& s) {
  return surplus(s.capacity, s.device_free + s.held + s.inherited);
}

/// What other processes hold. Empty if that is unknown, or NVML meant another process's number.
std::optional<Bytes> neighbours(const Shortage& s) {
  if (!s.in_process || *s.in_process < s.held + s.inherited) return std::nullopt;
  return surplus(outside(s), *s.in_process - s.held - s.inherited);
}

std::string inside_the_pool(const Shortage& s) {
  std::string text = "torch_pool holds " + format_size(s.held) + ": " + format_size(s.live) +
                     " live, " + format_size(s.pending) + " waiting on streams, " +
                     format_size(s.private_free) + " kept for CUDA graphs and private pools, " +
                     format_size(stranded(s)) + " stranded in partly used pages, and " +
                     format_size(s.idle) + " idle. ";
  if (s.on_host > 0) text += "Those figures include " + format_size(s.on_host) + " spilled. ";
  if (s.paused > 0) text += "Those figures include " + format_size(s.paused) + " paused. ";
  if (s.reserved > 0) text += "Of that, " + format_size(s.reserved) + " is reserved. ";
  if (s.inherited > 0) {
    text += "Tensors from before enable() hold another " + format_size(s.inherited) + ". ";
  }
  return text;
}

std::string outside_the_pool(const Shortage& s) {
  const std::string total = format_size(outside(s)) + " is used outside the pool";
  const std::optional<Bytes> others = neighbours(s);
  if (!others) return total + ", by CUDA itself, other libraries or other processes. ";
  return total + ": " + format_size(outside(s) - *others) +
         " by this process's CUDA context and libraries, and " + format_size(*others) +
         " by other processes and the driver. ";
}

std::string name_the_neighbours(const Shortage& s) {
  constexpr std::size_t kMostNamed = 4;
  constexpr std::array kAnswers{"was asked, and has no idle memory to give",
                                "was asked, and did not answer",
                                "was not asked, because its idle memory would not have helped",
                                "was not asked, because it does not have cooperate=on",
                                "was not asked, because this job does not have cooperate=on"};
  std::string text;
  for (const Neighbour& job : s.neighbours | std::views::take(kMostNamed)) {
    text += "Process " + std::to_string(job.process) + " (" + job.command + ") holds " +
            format_size(job.held) +
            (job.reserved > 0 ? ", with " + format_size(job.reserved) + " reserved" : "") +
            "; it " + kAnswers.at(static_cast<std::size_t>(job.answer)) + ". ";
  }
  return text + (s.neighbours.size() > kMostNamed ? "`torch-pool top` lists the rest. " : "");
}

std::string largest_blocks(const Shortage& s) {
  std::string list;
  for (const Bytes size : s.largest) {
    if (size > 0) list += (list.empty() ? "" : ", ") + format_size(size);
  }
  return list.empty() ? "" : "Largest live blocks: " + list + ". ";
}

/// The pages that the request could not get. Zero if something other than memory was missing.
Bytes lacking(const Shortage& s) {
  const Bytes room = std::min(surplus(s.limit, s.held), s.device_free);
  return surplus(round_up(s.requested, kSmallestPage), s.idle + room);
}

/// A setting as it is typed. It is rounded up, so that it is enough.
std::string covering(const std::string& name, Bytes size) {
  return name + "=" + std::to_string(round_up(size, kSmallestPage) / kMiB) +
         "MiB covers this request";
}

std::string enough_to_spill(const Shortage& s) {
  return covering("spill", s.on_host + s.requested);
}

/// For a request that memory in the pool would have served. Empty if there is no such memory.
std::string remedy_inside(const Shortage& s) {
  const Bytes reach = s.within_reach() + s.private_free;
  // Whether the request would fit if `more` were as good as free.
  const auto helps = [&](Bytes more, Bytes still_unusable) {
    return more > 0 && s.live + s.requested + still_unusable <= reach;
  };
  if (s.capturing && helps(s.idle + s.pending, s.private_free + stranded(s))) {
    return "Memory in recent use cannot be reclaimed during a graph capture; call"
           " torch.cuda.empty_cache() before capturing.";
  }
  if (s.reserved > 0 && helps(s.idle, s.private_free + stranded(s))) {
    return "Reserved pages cannot become plain segments; reserve less.";
  }
  if (helps(s.private_free, stranded(s))) {
    return "Delete the CUDA graphs and MemPools that you no longer need, or let graphs share a "
           "pool.";
  }
  // A gain of less than a hundredth would only put the error off to one of the next requests.
  const Bytes gain = surplus(s.idle_in_smallest_pages, s.idle);
  if (lacking(s) > 0 && gain >= std::max(lacking(s), reach / 100)) {
    return "Set page_size=2MiB, which would strand " + format_size(gain) + " less.";
  }
  return "";
}

std::string remedy_outside(const Shortage& s) {
  const Bytes wanted = s.held + surplus(round_up(s.requested, kSmallestPage), s.idle);
  if (s.is_over_budget() && wanted <= s.held + s.device_free) {
    return "The device has room: raise the budget or the memory fraction" +
           (wanted > s.limit ? "; " + covering("budget", wanted + s.inherited) : "") + ".";
  }
  const auto was_asked = [](const Neighbour& job) {
    return job.answer <= Neighbour::Answer::silent;
  };
  Bytes with_those_asked = 0;
  for (const Neighbour& job : s.neighbours)
    with_those_asked += was_asked(job) ? surplus(job.held, job.reserved) : 0;
  if (!s.is_over_budget() && with_those_asked > 0 && with_those_asked >= lacking(s)) {
    return "Other jobs keep what is missing: run their work inside torch_pool.turn(), so that they"
           " give way between turns, or raise oom_timeout to wait longer.";
  }
  // A context and its libraries seldom take this much, so the rest is likely a neighbour's.
  if (!s.is_over_budget() && neighbours(s).value_or(outside(s)) >= lacking(s) + (s.capacity / 50)) {
    return "Other users of the device hold what is missing: take it before they do (" +
           covering("reserve", wanted) +
           (s.has_waited ? "), or raise oom_timeout to wait longer."
                         : "), or wait for it with on_oom=wait_and_retry.");
  }
  return "The job needs more than there is: use a smaller batch, or gradient checkpointing, or set "
         "offload." +
         (s.spilling.suits_request
              ? " If this is a rare spike, let it use slow host memory: " + enough_to_spill(s) + "."
              : "");
}

std::string remedy(const Shortage& s) {
  if (s.purpose == Purpose::resume) return "It is still paused: free memory, and resume again.";
  if (s.purpose == Purpose::reserve) {
    if (s.is_over_budget()) return "Reserve less, or raise the budget.";
    return s.could_ever_fit() ? "Reserve less, or pass timeout= to wait." : "Reserve less.";
  }
  if (s.lacks_addresses && (lacking(s) == 0 || s.spilling.limit > 0)) {
    return "The process is short of addresses; raise `ulimit -v`.";
  }
  if (s.spilling.limit > 0) {
    return s.on_host + s.requested > s.spilling.limit
               ? "Spilling is limited to " + format_size(s.spilling.limit) + "; " +
                     enough_to_spill(s) + "."
               : "The host has too little free memory to spill to.";
  }
  if (s.requested > s.capacity) return "The request is larger than the device; check its shape.";
  const std::string inside = remedy_inside(s);
  return inside.empty() ? remedy_outside(s) : inside;
}

std::string shortfall(const Shortage& s) {
  const bool is_known = s.purpose == Purpose::allocate && lacking(s) > 0;
  return is_known ? "The request is " + format_size(lacking(s)) + " short. " : "";
}

std::string describe(const Shortage& s) {
  constexpr std::array kVerbs{"allocate ", "reserve ", "resume "};
  const std::string opening =
      std::string("CUDA out of memory. Tried to ") + kVerbs.at(static_cast<std::size_t>(s.purpose));
  if (s.requested >= kExbibyte) return opening + "more than 1EB memory.";
  return opening + format_size(s.requested) + ". GPU " + std::to_string(s.device) +
         " has a total capacity of " + format_size(s.capacity) + " of which " +
         format_size(s.device_free) + " is free. " +
         (s.limit != kUnlimited ? format_size(s.budget) + " allowed by the budget. " : "") +
         inside_the_pool(s) + outside_the_pool(s) + name_the_neighbours(s) + largest_blocks(s) +
         shortfall(s) + remedy(s);
}

}  // namespace

OutOfMemory::OutOfMemory(const Shortage& shortage)
    : Error(describe(shortage)), shortage_(shortage) {}

}  // namespace torch_pool
