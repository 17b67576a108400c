#include "trace/trace_writer.h"

#include <fcntl.h>
#include <sys/file.h>

#include <cstdio>
#include <filesystem>

#include "base/errors.h"
#include "base/process.h"

namespace torch_pool {
namespace {

/// A pool that gets this far ahead of the disk waits for it, which bounds the memory.
constexpr std::size_t kLongestQueue = std::size_t{1} << 17U;
constexpr std::chrono::milliseconds kWriteInterval{100};
constexpr std::string_view kLastLine = "# end\n";

/// Not open if another process is writing to the file.
Descriptor open_alone(const std::string& path) {
  Descriptor file(::open(path.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0666));
  if (!file.is_open()) throw Error(with_reason("cannot open it", errno));
  if (!std::filesystem::is_regular_file(path)) return file;
  if (flock(file.get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) return {};
  if (ftruncate(file.get(), 0) != 0) throw Error(with_reason("cannot empty it", errno));
  return file;
}

}  // namespace

TraceWriter::~TraceWriter() {
  if (!thread_.joinable()) return;
  {
    const std::scoped_lock lock(mutex_);
    ending_ = true;
  }
  signal_.notify_one();
  thread_.join();
}

// NOLINTNEXTLINE(bugprone-exception-escape): only if the host has no memory or threads left.
void TraceWriter::add(const Entry& entry) noexcept {
  if (!thread_.joinable()) [[unlikely]] {
    thread_ = std::thread([this] { run(); });
  }
  std::unique_lock queue_lock(queue_lock_);
  queue_.push_back(entry);
  if (queue_.size() < kLongestQueue / 2) return;
  if (queue_.size() == kLongestQueue / 2) {
    const std::scoped_lock lock(mutex_);
    hurried_ = true;
    signal_.notify_one();
  }
  while (queue_.size() >= kLongestQueue) {
    queue_lock.unlock();
    std::this_thread::sleep_for(std::chrono::microseconds(100));
    queue_lock.lock();
  }
}

void TraceWriter::run() {
  block_signals_on_this_thread();
  open();
  std::vector<Entry> entries;
  for (bool last = false; !last; entries.clear()) {
    {
      std::unique_lock lock(mutex_);
      signal_.wait_for(lock, kWriteInterval, [&] { return hurried_ || ending_; });
      hurried_ = false;
      last = ending_;
    }
    {
      const std::scoped_lock queue_lock(queue_lock_);
      std::swap(entries, queue_);
    }
    if (file_.is_open()) write(entries);
  }
  write(kLastLine);
  flock(file_.get(), LOCK_UN);  // Closing would leave the lock with any forked worker.
}

void TraceWriter::open() {
  try {
    file_ = open_alone(path_);
    if (!file_.is_open()) {
      std::filesystem::path own(path_);
      path_ = own.replace_extension(".pid" + std::to_string(getpid()) + own.extension().string());
      file_ = open_alone(path_);
    }
    write(std::string(kRecordingHeader).append("\n"));
  } catch (const std::runtime_error& error) {
    give_up(error.what());
  }
}

void TraceWriter::write(const std::vector<Entry>& entries) {
  std::string text;
  const auto add_number = [&](std::size_t number) { text += ' ', text += std::to_string(number); };
  for (const auto& [kind, address, size, stream] : entries) {
    text += kEventLetters[static_cast<std::size_t>(kind)];
    if (kind == TraceEvent::Kind::allocate) {
      numbers_[address] = allocations_++;
      add_number(size);
      add_number(number_of(stream));
    } else if (kind == TraceEvent::Kind::use) {
      add_number(numbers_[address]);
      add_number(number_of(stream));
    } else if (kind == TraceEvent::Kind::free) {
      add_number(numbers_.extract(address).mapped());
    }
    text += '\n';
  }
  if (text.size() + kLastLine.size() > room_) {
    give_up("it has reached the largest size of a trace");
  }
  write(text);
}

void TraceWriter::write(std::string_view text) {
  while (file_.is_open() && !text.empty()) {
    const ssize_t written = ::write(file_.get(), text.data(), text.size());
    if (written < 0) {
      give_up(with_reason("cannot write", errno));
      return;
    }
    text.remove_prefix(static_cast<std::size_t>(written));
    room_ = surplus(room_, static_cast<Bytes>(written));
  }
}

void TraceWriter::give_up(const std::string& reason) {
  std::fputs(("torch_pool: stopped recording to " + path_ + ": " + reason + "\n").c_str(), stderr);
  file_ = {};
  numbers_ = {};
}

/// Streams past the format's limit share its last number.
std::size_t TraceWriter::number_of(Stream stream) {
  return streams_.try_emplace(stream, std::min(streams_.size(), kMostStreams - 1)).first->second;
}

}  // namespace torch_pool
