#include "neighbours/board.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>

#include <random>

#include "base/errors.h"
#include "base/shared_folder.h"

namespace torch_pool {
namespace {

namespace fs = std::filesystem;

/// How long the driver may take to free the memory of a process that has ended.
constexpr std::chrono::seconds kTimeToExit{5};

std::string name_of(JobId job) { return std::to_string(static_cast<std::uint64_t>(job)); }

std::optional<Card> read_card(const Uninherited& file) {
  constexpr int kTries = 4;  // Its owner may be writing it.
  for (int tried = 0; tried < kTries; ++tried) {
    struct {
      Card card;
      char beyond = 0;
    } found;
    if (pread(file.get(), &found, sizeof(Card) + 1, 0) != sizeof(Card)) break;
    if (found.card.is_sound()) return found.card;
  }
  return std::nullopt;
}

}  // namespace

Board::Board(std::string gpu) : gpu_(std::move(gpu)), folder_(shared_folder()) {
  constexpr int kTries = 8;
  std::ignore = sweep("", kTimeToExit);
  for (int tried = 1; !try_to_sit_down(); ++tried) {
    unlink(card_path().c_str());
    if (tried == kTries) throw Error("cannot lock a file in " + folder_.string());
  }
  try {
    if (const int code = posix_fallocate(file_->get(), 0, sizeof(Card)); code != 0)
      throw Error(with_reason("cannot write in " + folder_.string(), code));
    doorbell_ = std::make_unique<Doorbell>(bell_of(id_));
  } catch (const Error&) {
    unlink(card_path().c_str());
    throw;
  }
}

/// Until the new file is locked, a neighbour may take it for a dead job's and remove it.
bool Board::try_to_sit_down() {
  std::random_device random;
  id_ = JobId{std::uniform_int_distribution<std::uint64_t>(1)(random)};
  const fs::path path = card_path();
  file_ = std::make_unique<Uninherited>(
      [&] { return open(path.c_str(), O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, S_IRUSR | S_IWUSR); });
  if (file_->get() < 0) throw Error(with_reason("cannot write in " + folder_.string(), errno));
  return flock(file_->get(), LOCK_EX | LOCK_NB) == 0 && is_intact();
}

fs::path Board::card_path() const { return folder_ / (gpu_ + "." + name_of(id_) + ".card"); }
fs::path Board::bell_of(JobId job) const { return folder_ / (name_of(job) + ".bell"); }

bool Board::is_intact() const { return access(card_path().c_str(), F_OK) == 0; }

void Board::post(Card card) const {
  card.id = id_;
  card.seal();
  std::ignore = pwrite(file_->get(), &card, sizeof card, 0);  // If it fails, the job seems stopped.
}

Neighbours Board::read() const { return sweep(gpu_ + ".", kTimeToExit); }

Neighbours Board::sweep(const std::string& prefix, Duration grace) const {
  Neighbours found;
  const fs::path own = card_path();
  std::error_code ignored;
  for (fs::directory_iterator at(folder_, ignored), end; at != end; at.increment(ignored)) {
    const fs::path& path = at->path();
    if (path.extension() != ".card" || !path.filename().string().starts_with(prefix) || path == own)
      continue;
    const Uninherited file(
        [&] { return open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK); });
    if (file.get() < 0) continue;
    const std::optional<Card> card = read_card(file);
    if (flock(file.get(), LOCK_SH | LOCK_NB) != 0) {
      if (card) found.present.push_back(*card);
    } else if (card && std::chrono::abs(Instant::clock::now() - card->written) < grace) {
      found.gone.push_back(*card);
    } else {
      const std::string job = path.stem().extension().string();  // With the dot before it.
      if (!job.empty()) unlink((folder_ / (job.substr(1) + ".bell")).c_str());
      unlink(path.c_str());
    }
  }
  return found;
}

void Board::leave() const {
  if (file_->get() < 0) return;
  unlink(bell_of(id_).c_str());
  unlink(card_path().c_str());
  if (read().present.empty()) std::ignore = sweep(gpu_ + ".", Duration::zero());
}

}  // namespace torch_pool
