#pragma once

#include <chrono>

#include "uses/forecast.h"

namespace torch_pool {

struct OffloadTuning {
  /// A tensor that is used again within so many events would be back before it had left.
  static constexpr Forecast::Tick kShortGap = 8;
  /// Activations have fewer uses than this, so a tensor with more can serve as an anchor.
  std::uint32_t uses_of_an_anchor = 8;

  /// An event makes about one tensor. So this keeps up, and one wrong forecast wastes little.
  int sends_per_event = 2;

  /// At the very limit each request moves pages. So a 32nd of the room stays free where that sends
  /// no more: blocks that are leaving anyway go that much earlier, and fetches start that much
  /// later.
  Bytes room_per_play = 32;

  /// A product reads one operand again for each tile of the other. So an operand is fetched if the
  /// others have a 32nd of its size, or are large by themselves. What is read once, as in decoding,
  /// is as fast in place.
  Bytes size_per_other_operands = 32, large_other_operands = 512 * kKiB;
  /// Room for this many copies keeps the bus busy while the first of them is in use,
  Bytes copies_at_once = 4;
  /// unless they would take more than an eighth of the device.
  Bytes room_per_copies = 8;

  /// What a use in place costs, in crossings of the bus: a write, and a read through indices.
  double cost_of_write = 1.5, cost_of_lookup = 0.25;
  /// A pointer or a graph can use a block unseen, so it seems to cost that much more in each step.
  double cost_of_pointer = 0.5, cost_of_graph = 1000;
  /// Libraries go over a workspace many times in each call, so it leaves last of all.
  double cost_of_workspace = 10000;
  /// Swapping a host page for a device page costs about so many crossings.
  double cost_of_swap = 3;
  /// A swap waits for the device, so it moves at least a 32nd of the room.
  Bytes room_per_swap = 32;
  /// If another thread stays busy, the next swap is put off for ten times as long as this one
  /// waited, so that the job spends little of its time waiting.
  int pause_per_refusal = 10;
  /// A swap for a neighbour gives up on the offloader's lock, whose holder may be waiting for it.
  std::chrono::milliseconds patience_for_lock{100};
  /// Memory that has to leave within 32 steps of its return came back too early. Each such relapse
  /// makes the plan cover four times as many steps, up to the most.
  std::size_t relapse = 32, most_steps = 256;

  /// The host memory goes once the job has fitted for so many steps, and each later time for four
  /// times as many.
  std::size_t steps_to_release = 32;
  /// The gate stays up eight times as long, so that it sees a rare long batch from its start.
  std::size_t releases_to_sleep = 8;
  /// The warning waits for a step that was planned, whose cost is that of the later ones.
  std::size_t steps_to_settle = 5;
  /// A job that empties the cache in every step must not make its host pages anew.
  std::chrono::seconds keeping_host_memory{60};
};
inline constexpr OffloadTuning kOffload;

struct RecomputeTuning {
  /// So many events after a tensor's last use, the temporaries that it was made from are gone, and
  /// its price is known.
  Forecast::Tick rest = 24;
  /// Entries. It covers any activation function, and keeps a walk of the tape short.
  std::size_t longest_chain = 24;
  /// A loop that feeds each result back must not grow the tape for ever.
  std::size_t deepest_tape = 512;
  /// What has to be made again at once takes at most an eighth of the room.
  Bytes room_per_burst = 8;
};
inline constexpr RecomputeTuning kRecompute;

}  // namespace torch_pool
