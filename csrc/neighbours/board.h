#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "neighbours/doorbell.h"

namespace torch_pool {

/// The cards of the other jobs on one GPU.
struct Neighbours {
  std::vector<Card> present;
  /// They have only just ended, and the driver may not have freed their memory yet.
  std::vector<Card> gone;
};

/// This job's place in the shared folder, for one GPU. Safe from any thread.
///
/// Each job has a file `GPU.ID.card` and a socket `ID.bell`. It locks the file for as long as it
/// lives. The kernel drops that lock however the job ends, and whoever notices removes both.
class Board {
 public:
  /// Throws `Error` if the folder cannot be used.
  explicit Board(std::string gpu);
  Board(const Board&) = delete;
  Board& operator=(const Board&) = delete;
  ~Board() { leave(); }

  [[nodiscard]] JobId id() const { return id_; }
  /// False once something has deleted the card, as logging out may.
  [[nodiscard]] bool is_intact() const;

  void post(Card card) const;
  /// It leaves out cards that are damaged or of another version.
  [[nodiscard]] Neighbours read() const;
  void ring(JobId job) const { Doorbell::ring(bell_of(job)); }
  [[nodiscard]] const Doorbell& doorbell() const { return *doorbell_; }

  /// Removes this job's files, and those of jobs that have ended. Does nothing in a forked child.
  void leave() const;

 private:
  [[nodiscard]] std::filesystem::path card_path() const;
  [[nodiscard]] std::filesystem::path bell_of(JobId job) const;
  [[nodiscard]] bool try_to_sit_down();
  /// Removes the files of jobs that have been silent and dead for longer than `grace`.
  [[nodiscard]] Neighbours sweep(const std::string& prefix, Duration grace) const;

  std::string gpu_;
  std::filesystem::path folder_;
  JobId id_{};
  std::unique_ptr<Uninherited> file_;
  std::unique_ptr<Doorbell> doorbell_;
};

}  // namespace torch_pool
