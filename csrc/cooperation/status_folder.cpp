#include "cooperation/status_folder.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>

#include <random>

#include "base/errors.h"
#include "base/shared_folder.h"

namespace torch_pool {
namespace {

namespace fs = std::filesystem;

std::string name_of(JobId job) { return std::to_string(static_cast<std::uint64_t>(job)); }

std::optional<JobStatus> read_status(const Uninherited& file) {
  constexpr int kTries = 4;  // Its owner may be writing it.
  for (int tried = 0; tried < kTries; ++tried) {
    struct {
      JobStatus status;
      char beyond = 0;
    } found;
    if (pread(file.get(), &found, sizeof(JobStatus) + 1, 0) != sizeof(JobStatus)) break;
    if (found.status.is_sound()) return found.status;
  }
  return std::nullopt;
}

}  // namespace

StatusFolder::StatusFolder(std::string gpu, TimeSource clock)
    : gpu_(std::move(gpu)), clock_(std::move(clock)), path_(shared_folder()) {
  constexpr int kTries = 8;
  std::ignore = sweep("", kCooperation.time_to_exit);
  for (int tried = 1; !try_to_register(); ++tried) {
    unlink(status_path().c_str());
    if (tried == kTries) throw Error("cannot lock a file in " + path_.string());
  }
  try {
    if (const int code = posix_fallocate(file_->get(), 0, sizeof(JobStatus)); code != 0)
      throw Error(with_reason("cannot write in " + path_.string(), code));
    socket_ = std::make_unique<WakeupSocket>(socket_of(id_));
  } catch (const Error&) {
    unlink(status_path().c_str());
    throw;
  }
}

/// Until the new file is locked, a neighbour may take it for a dead job's and remove it.
bool StatusFolder::try_to_register() {
  std::random_device random;
  id_ = JobId{std::uniform_int_distribution<std::uint64_t>(1)(random)};
  const fs::path path = status_path();
  file_ = std::make_unique<Uninherited>(
      [&] { return open(path.c_str(), O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, S_IRUSR | S_IWUSR); });
  if (file_->get() < 0) throw Error(with_reason("cannot write in " + path_.string(), errno));
  return flock(file_->get(), LOCK_EX | LOCK_NB) == 0 && is_intact();
}

fs::path StatusFolder::status_path() const { return path_ / (gpu_ + "." + name_of(id_) + ".card"); }
fs::path StatusFolder::socket_of(JobId job) const { return path_ / (name_of(job) + ".bell"); }

bool StatusFolder::is_intact() const { return access(status_path().c_str(), F_OK) == 0; }

void StatusFolder::post(JobStatus status) const {
  status.id = id_;
  status.seal();
  std::ignore =
      pwrite(file_->get(), &status, sizeof status, 0);  // If it fails, the job seems stopped.
}

Neighbours StatusFolder::read() const { return sweep(gpu_ + ".", kCooperation.time_to_exit); }

Neighbours StatusFolder::sweep(const std::string& prefix, Duration grace) const {
  Neighbours found;
  const std::string own = status_path();
  const std::string start = path_ / prefix;
  std::error_code ignored;
  for (fs::directory_iterator at(path_, ignored), end; at != end; at.increment(ignored)) {
    const fs::path& path = at->path();
    const std::string& name = path.native();
    if (!name.ends_with(".card") || !name.starts_with(start) || name == own) continue;
    const Uninherited file(
        [&] { return open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK); });
    if (file.get() < 0) continue;
    const std::optional<JobStatus> status = read_status(file);
    if (flock(file.get(), LOCK_SH | LOCK_NB) != 0) {
      if (status) found.present.push_back(*status);
    } else if (status && std::chrono::abs(clock_() - status->written) < grace) {
      found.gone.push_back(*status);
    } else {
      const std::string job = path.stem().extension().string();  // With the dot before it.
      if (!job.empty()) unlink((path_ / (job.substr(1) + ".bell")).c_str());
      unlink(path.c_str());
    }
  }
  return found;
}

void StatusFolder::leave() const {
  if (file_->get() < 0) return;
  unlink(socket_of(id_).c_str());
  unlink(status_path().c_str());
  if (read().present.empty()) std::ignore = sweep(gpu_ + ".", Duration::zero());
}

}  // namespace torch_pool
