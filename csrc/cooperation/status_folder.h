#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "cooperation/wakeup_socket.h"

namespace torch_pool {

/// The statuses of the other jobs on one GPU.
struct Neighbours {
  std::vector<JobStatus> present;
  /// They have only just ended, and the driver may not have freed their memory yet.
  std::vector<JobStatus> gone;
};

/// This job's place in the shared folder, for one GPU. Safe from any thread.
///
/// Each job has a file `GPU.ID.card`, which holds its status, and a socket `ID.bell`. It locks the
/// file for as long as it lives. The kernel drops that lock however the job ends, and whoever
/// notices removes both.
class StatusFolder {
 public:
  /// Throws `Error` if the folder cannot be used.
  StatusFolder(std::string gpu, TimeSource clock);
  StatusFolder(const StatusFolder&) = delete;
  StatusFolder& operator=(const StatusFolder&) = delete;
  ~StatusFolder() { leave(); }

  [[nodiscard]] JobId id() const { return id_; }
  /// False once something has deleted the status, as logging out may.
  [[nodiscard]] bool is_intact() const;

  void post(JobStatus status) const;
  /// It leaves out statuses that are damaged or of another version.
  [[nodiscard]] Neighbours read() const;
  void wake(JobId job) const { WakeupSocket::send(socket_of(job)); }
  void ask_to_trim(JobId job) const {
    WakeupSocket::send(socket_of(job), WakeupSocket::Message::trim);
  }
  [[nodiscard]] const WakeupSocket& socket() const { return *socket_; }

  /// Removes this job's files, and those of jobs that have ended. Does nothing in a forked child.
  void leave() const;

 private:
  [[nodiscard]] std::filesystem::path status_path() const;
  [[nodiscard]] std::filesystem::path socket_of(JobId job) const;
  [[nodiscard]] bool try_to_register();
  /// Removes the files of jobs that have been silent and dead for longer than `grace`.
  [[nodiscard]] Neighbours sweep(const std::string& prefix, Duration grace) const;

  std::string gpu_;
  TimeSource clock_;
  std::filesystem::path path_;
  JobId id_{};
  std::unique_ptr<Uninherited> file_;
  std::unique_ptr<WakeupSocket> socket_;
};

}  // namespace torch_pool
