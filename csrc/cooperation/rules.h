#pragma once

#include <span>

#include "cooperation/status_folder.h"

// Who goes next. Every waiting job works that out for itself from the same statuses, so no job has
// to lead, and none is missed when it dies. docs/design.md explains the rules.

namespace torch_pool {

/// What a waiting job sees.
struct View {
  JobStatus self;
  Neighbours others;
  Bytes free = 0;  ///< On the device.
  Bytes headroom = 0;
  Instant now{};
};

struct Verdict {
  enum class Kind : std::uint8_t {
    go,        ///< There is room for its claim.
    gather,    ///< It is next, and the room is on its way.
    await,     ///< It is next, once running jobs have ended their turns.
    queue,     ///< Another job is next.
    blocked,   ///< Its claim does not fit beside what the others are using.
    deadlock,  ///< The same, and the others are all waiting too. It is the one to give up.
  };

  Kind kind = Kind::queue;
  Ask ask = Ask::nothing;
  JobId victim{};
  Bytes victim_keeps = 0;
  std::size_t ahead = 0;  ///< The jobs before it in line.
  /// Whether a job that is blocked may try to go on with less than its peak. As a rule only one
  /// may, because two would get stuck halfway up.
  bool may_go_stepwise = false;
};

[[nodiscard]] Verdict decide(const View& view);

/// Jobs that are overdue come first, then higher priorities, and then those who came first.
[[nodiscard]] bool goes_before(const JobStatus& first, const JobStatus& second);

/// Whether a job takes part, and is neither stopped nor dead.
[[nodiscard]] bool takes_part(const JobStatus& status, Instant now);

/// The most that could come free for the job, if the neighbours gave up all that they can. Those
/// who have done nothing for `timeout` are expected to keep their live memory.
[[nodiscard]] Bytes most_obtainable(const View& view, Duration timeout);

/// What the waiting jobs ask of one job.
struct Demands {
  bool any_waits = false;
  bool is_short_of_time = false;  ///< One of them cannot wait for a turn to end by quiet.
  bool idle = false;              ///< Release idle memory.
  bool turn = false;              ///< End the turn between two steps.
  bool is_urgent = false;         ///< The job that asks for the turn is overdue.
  Bytes keep = kUnlimited;        ///< Move live memory to the host, and hold no more than this.
};

[[nodiscard]] Demands demands_on(const JobStatus& self, std::span<const JobStatus> others,
                                 Instant now);

}  // namespace torch_pool
