#pragma once

#include <array>
#include <chrono>
#include <cstdint>
#include <string>

#include "cooperation/tuning.h"

namespace torch_pool {

/// A random number. Process numbers would not do, because they repeat between containers.
enum class JobId : std::uint64_t {};

enum class Phase : std::uint8_t {
  resting,  ///< Between steps, or doing nothing. It releases its idle memory when asked.
  running,  ///< It has a turn. The others leave it room to grow.
  waiting,  ///< In line for a turn.
};

/// What a waiting job asks of the others. Each includes those before it.
enum class Ask : std::uint8_t {
  nothing,
  idle,       ///< Jobs that are not running give their idle memory.
  turn,       ///< Running jobs end their turn when they next hold little.
  last_call,  ///< It is about to fail or spill, so running jobs give their idle memory too.
};

/// The facts that `JobStatus::flags` can state.
enum class Flag : std::uint8_t {
  cooperates = 1,
  in_turn_scope = 2,  ///< Inside `torch_pool.turn()`.
  releasing = 4,      ///< It is releasing memory just now.
  overdue = 8,        ///< It has waited so long that it goes before any priority.
  stepwise = 16,      ///< It asks for one request at a time, because its peak does not fit.
  evicted = 32,       ///< Some of its live memory went to the host for a neighbour.
  parked = 64,        ///< It is between two `turn()` scopes, or has left the GPU alone for a while.
  stalled = 128,      ///< It has waited for so long that running jobs are unlikely to make room.
};

/// All that a job tells its neighbours about itself on one GPU. It is written to a file as it is.
///
/// `torch_pool/_cli/statuses.py` reads it as far as `trimmed`. Any change needs a new `kVersion`.
struct JobStatus {
  static constexpr std::uint64_t kVersion = 0x32'64'72'61'63'2d'70'74;

  std::uint64_t version = kVersion;
  std::uint64_t checksum = 0;  ///< Reveals a status that was read while it was being written.
  std::array<char, 256> command{};
  JobId id{};
  std::uint64_t process = 0;
  Instant written{};
  std::uint8_t flags = 0;
  Phase phase = Phase::resting;
  Ask ask = Ask::nothing;
  std::uint8_t uses_scopes = 0;  ///< Whether it says with `turn()` when it works.
  std::int32_t priority = 0;
  Bytes capacity = 0;
  Bytes held = 0;
  Bytes live = 0;
  Bytes idle = 0;
  Bytes reserved = 0;
  Bytes on_host = 0;
  Bytes waited_for = 0;
  Instant trim_began{};  ///< Of the latest `torch-pool trim` that is done.
  Bytes trimmed = 0;

  std::uint64_t team = 0;  ///< The same for the ranks of one distributed job. Otherwise zero.
  Instant ticket{};        ///< When it got in line for this turn.
  Instant since{};         ///< When the wait that it is in began.
  Instant active{};        ///< When it last allocated or freed.
  Instant released{};      ///< When it last set out to release its idle memory, once that is done.
  Bytes claim = 0;         ///< What it expects to hold at the peak of this turn.
  Bytes guess = 0;         ///< What it may need beyond that, while its peak is still rising.
  Bytes keeps = 0;         ///< What it would hold if it ended its turn between two steps.
  Bytes releasable = 0;    ///< Idle memory that it would release.
  Bytes movable = 0;       ///< Live memory that may go to the host, because nothing uses it now.
  JobId victim{};          ///< It asks this job to move live memory to the host,
  Bytes victim_keeps = 0;  ///< until that one holds no more than this.

  [[nodiscard]] bool has(Flag flag) const { return (flags & static_cast<unsigned>(flag)) != 0; }
  void set(Flag flag, bool value) {
    const auto bit = static_cast<unsigned>(flag);
    flags = static_cast<std::uint8_t>(value ? flags | bit : flags & ~bit);
  }
  [[nodiscard]] bool is_teammate_of(const JobStatus& other) const {
    return team != 0 && team == other.team;
  }
  /// False for a job that is stopped or dead.
  [[nodiscard]] bool answers(Instant now) const;
  /// The start of the command line, in printable ASCII.
  [[nodiscard]] std::string short_command() const;

  void seal();
  /// Whether it is whole, of this version, and within reason.
  [[nodiscard]] bool is_sound() const;
};

/// A blank status that names this process.
[[nodiscard]] JobStatus status_of_this_process();

}  // namespace torch_pool
