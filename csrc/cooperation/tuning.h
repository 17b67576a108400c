#pragma once

#include "base/runtime.h"
#include "base/units.h"

namespace torch_pool {

/// Every number that shapes how jobs share a GPU. A `_part` is a divisor: 32 means one part in 32.
struct CooperationTuning {
  using Ms = std::chrono::milliseconds;

  // Keeping in touch

  /// How often a job posts its status. It costs little, and is fresh enough for `torch-pool top`.
  Ms post_interval{250};
  /// The same while a neighbour waits, when any delay leaves the GPU idle.
  Ms post_interval_while_asked{3};
  /// A job that misses a dozen posts is stopped or dead.
  Ms longest_silence{3000};
  /// A stopped job may be continued, so it is waited for this long.
  Ms wait_for_stopped{10000};
  /// How long the driver may take to free the memory of a process that has ended.
  Ms time_to_exit{5000};
  /// How often a waiting job looks: at first and when room is near, and later.
  Ms poll_early{1}, early{100}, poll_late{5};
  /// A look reads every status, so in a longer line each job looks less often: the next one by the
  /// length over this, and the others by the length times this.
  int line_factor = 4;
  /// Between two looks it notices this soon that a neighbour has woken it.
  Ms longest_nap{50};
  /// A context takes about 500 MiB, and a whole sweep may start at once. So a job asks for idle
  /// memory first if less than this is free, or less than that part of a small device.
  Bytes room_for_contexts = 8 * kGiB, room_for_contexts_part = 4;

  // Turns

  /// A turn lasts at least this long, and longer by the job's peak. That is ten handovers.
  Ms shortest_slice{250}, slice_per_gib{120};
  int handovers_per_slice = 10;
  /// A job that neither allocates nor frees for this long has stopped working.
  Ms quiet_ends_turn{2000};
  /// With a neighbour waiting, a shorter pause ends the turn of a job that has come down from its
  /// peak: on the way down, or all the way.
  Ms quiet_on_the_way_down{250}, quiet_after_fall{5};
  Bytes on_the_way_down_part = 3, all_the_way_down_part = 8;
  /// A job that loops keeps its turn through twice its usual pause, taken to be at least this.
  Ms shortest_pause{10};
  /// Ending a turn frees too little unless the job comes down by this part of its peak.
  Bytes worthwhile_fall_part = 16;
  /// Small things, such as a loss that is logged, need no turn.
  Bytes needs_no_turn_part = 64;
  /// A job this much smaller than what it competes with passes without waiting.
  Bytes negligible_part = 32;

  // Live memory

  /// A job that has not used the GPU for this long is parked.
  Ms quiet_parks{20};
  /// A use that comes this soon after an eviction was held up by it. The job had only paused, so it
  /// waits for twice that pause from then on.
  Ms held_up{2};
  /// If a thread stays busy in native code, trying again holds up all others. So it is put off,
  /// and in line for so long that the jobs can find another way out of a deadlock.
  Ms after_refusal{1000}, after_refusal_in_line{10000};
  /// A busy job keeps its live memory for this many slices, since moving it costs about as much as
  /// a third of one. The line must move well within the default timeout, though.
  int slices_per_stay = 10;
  Ms longest_stay{20000};

  // Waiting

  /// Releasing memory waits for the device. It is counted on for this long, even with no timeout.
  Ms time_to_release{2000};
  /// Making host pages for live memory takes about a third of this.
  Ms time_to_evict_gib{1000};
  /// A job whose peak does not fit waits this long before it goes on one request at a time.
  Ms time_before_stepwise{3000};
  /// After this, or half of its timeout, a job goes before any priority.
  Ms longest_behind_priority{30000};
  /// The statuses and the device are not read at one instant. So they are believed to leave no hope
  /// only once the free memory has stood still, or they have said so for long.
  Ms standstill{50}, long_enough{1000};
  /// A request that fails with room that looked enough is tried again, each time with a margin four
  /// times as large, for the idle bytes that are stranded in partly used pages.
  int most_failures = 6;
  Bytes first_margin = 2 * kMiB;
  /// Another program may take the room while evicted memory is on its way back.
  int tries_to_bring_back = 3;
  Ms between_tries_to_bring_back{5000};

  // Learning a job's steps

  std::size_t turns_remembered = 16;
  /// A job whose peak is rising is expected to rise this many times as far again as it just did.
  /// Jobs that start together then leave most of the device to the first of them.
  Bytes rise_factor = 7;
  Ms rise_fades{1000};
  /// A peak that has grown by this part, as by an optimizer's state, outdates the low point.
  Bytes growth_part = 16;
  /// The low point is sought in spans that double in length, so that one covers a whole step.
  Ms first_span{1000}, longest_span{60000};
};

inline constexpr CooperationTuning kCooperation{};

}  // namespace torch_pool
