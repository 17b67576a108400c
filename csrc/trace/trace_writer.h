#pragma once

#include <condition_variable>
#include <mutex>
#include <string>
#include <thread>
#include <unordered_map>
#include <vector>

#include "base/descriptor.h"
#include "base/spin_lock.h"
#include "ledger/journal.h"
#include "trace/trace.h"

namespace torch_pool {

/// Records a pool's allocations as a trace, in the format of `docs/replay.md`.
///
/// The pool's threads only append to a queue. A thread of its own numbers the blocks and writes
/// several times a second, so a job that is killed loses little. If the file cannot be written, it
/// says so once on standard error, and the job goes on.
class TraceWriter final : public Journal {
 public:
  /// Nothing is opened or started before the first allocation. If another process is writing to
  /// `path` by then, this one adds its process number to the name.
  explicit TraceWriter(std::string path, Bytes largest_file = kLargestTrace)
      : path_(std::move(path)), room_(largest_file) {}
  TraceWriter(const TraceWriter&) = delete;
  TraceWriter& operator=(const TraceWriter&) = delete;
  /// Writes what is left, and ends the file.
  ~TraceWriter() override;

  void allocated(Address address, Bytes requested, Stream stream) noexcept override {
    add({TraceEvent::Kind::allocate, address, requested, stream});
  }
  void used(Address address, Stream stream) noexcept override {
    add({TraceEvent::Kind::use, address, 0, stream});
  }
  void freed(Address address) noexcept override { add({TraceEvent::Kind::free, address}); }
  void step_ended() noexcept override {
    if (thread_.joinable()) add({TraceEvent::Kind::step});
  }
  void cache_emptied() noexcept override {
    if (thread_.joinable()) add({TraceEvent::Kind::empty_cache});
  }

 private:
  struct Entry {
    TraceEvent::Kind kind = TraceEvent::Kind::step;
    Address address{};
    Bytes size = 0;
    Stream stream{};
  };

  void add(const Entry& entry) noexcept;
  void run();
  void open();
  void write(const std::vector<Entry>& entries);
  void write(std::string_view text);
  void give_up(const std::string& reason);
  [[nodiscard]] std::size_t number_of(Stream stream);

  SpinLock queue_lock_;
  std::vector<Entry> queue_;
  std::mutex mutex_;  ///< For the signal and the two flags.
  std::condition_variable signal_;
  bool hurried_ = false;
  bool ending_ = false;
  std::thread thread_;

  // The thread's own.
  std::string path_;
  Bytes room_;
  Descriptor file_;
  std::unordered_map<Address, std::size_t> numbers_;
  std::unordered_map<Stream, std::size_t> streams_{{Stream{}, 0}};
  std::size_t allocations_ = 0;
};

}  // namespace torch_pool
