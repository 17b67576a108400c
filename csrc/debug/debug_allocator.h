#pragma once

#include "base/runtime.h"
#include "debug/quarantine.h"
#include "debug/reports.h"

namespace torch_pool {

/// Serves one device's tensors from its pool, and catches their misuse. Safe from any thread.
///
/// Each tensor lies between two red zones, starts as poison, and remembers its last writer. The
/// zones are checked before the next writer, when it is freed, and when the program waits for the
/// device. All of that is queued work, so damage is found some time after it was done.
///
/// Note [Debugging private pools]. PyTorch's checkpoints of such a pool take each tensor for the
/// start of its block, so there is no zone before it. And a replay may write all over the pool from
/// any stream. So such a tensor is touched only while the program uses it, and one that was
/// allocated in a capture only by that graph.
///
/// Tensors of external streams come straight from the pool.
class DebugAllocator {
 public:
  /// A tensor that some code is given.
  struct Operand {
    Address address{};  ///< Anywhere in it.
    bool is_written = true;
  };
  /// Who asks for a tensor.
  struct Maker {
    const Site* site = nullptr;
    bool uses_it = false;   ///< It is a call that is about to write the tensor.
    bool keeps_it = false;  ///< It is inside a foreign call, which may keep the address.
  };

  DebugAllocator(Pool& pool, const Runtime& runtime, StreamClocks& clocks)
      : pool_(pool), runtime_(runtime), clocks_(clocks) {}

  /// The receipts name the tensor, without its zones. Throws `OutOfMemory`.
  [[nodiscard]] Receipt allocate(const Request& request, const Maker& maker);
  /// Empty unless `allocate` has guarded a tensor there. Never throws.
  std::optional<Receipt> free(Address address, const Origin* origin = nullptr);
  /// False unless `address` is in such a tensor.
  bool record_stream(Address address, StreamCalls& device, Stream stream);
  /// The pool has freed a block by itself.
  void forget(Address address);
  void empty_quarantine() { quarantine_.shrink_to(0); }
  /// A capture may be about to begin on `stream`.
  void before_capture(Stream stream);

  /// Call before the code at `site` runs with `stream` as its current one.
  void begin(const Site& site, Stream stream, std::span<const Operand> operands);
  /// Call after a foreign call, with its arguments and results.
  void end(const Site& site, Stream stream, std::span<const Operand> operands);
  /// Queues a check of every tensor.
  void check_all();
  /// The message for a bug that has come to light. It never waits.
  [[nodiscard]] std::optional<std::string> take_report();

 private:
  class Lock;
  /// The zones to check on each stream, with the notes that they had when they were added.
  using Checks = std::map<Stream, std::vector<RedZones>>;

  struct Tensor {
    RedZones zones;
    Stream owner{};
    Stream writer{};  ///< Where a check comes after the last write.
    StreamClocks::Moment painted{};
    Races::Uses uses{};
    Races::Uses inherited{};         ///< Until its first use.
    std::vector<Stream> others{};    ///< The streams besides its own that have been given it.
    std::vector<Stream> recorded{};  ///< Those that the program has told the allocator of.
    std::uint64_t capture = 0;       ///< The one that it was allocated in, if any.
    std::uint64_t pauses = 0;        ///< How many there had been by then.
    bool is_private = false;
    bool is_exposed = false;  ///< Code that cannot be seen may have its address.
    bool is_latest = false;   ///< It is in `latest_`.
  };

  [[nodiscard]] Receipt take_block(const Request& request);
  [[nodiscard]] Tensor* around(const Lock& lock, Address address);
  void note_use(const Lock& lock, Tensor& tensor, const Site& site, Stream stream);
  void share_with(const Lock& lock, Tensor& tensor, Stream stream);
  void set_writer(const Lock& lock, Tensor& tensor, const Site& site);
  [[nodiscard]] bool can_touch(const Lock& lock, const Tensor& tensor, Stream stream);
  void add_check(const Lock& lock, Checks& checks, const Tensor& tensor);
  void add_latest(const Lock& lock, Checks& checks);
  void launch(Checks& checks);
  void retire(const Lock& lock, const Tensor& tensor);

  Pool& pool_;
  Driver& driver_ = pool_.driver();
  const int device_ = driver_.traits().ordinal;
  const Runtime& runtime_;
  StreamClocks& clocks_;
  Quarantine quarantine_{pool_};

  std::mutex mutex_;                   ///< For the members below.
  std::map<Address, Tensor> tensors_;  ///< By their own start.
  /// Those that other code than PyTorch's has had since the last operator, which checks them.
  std::vector<Address> latest_;
  Races races_{clocks_, device_};
  std::optional<Race> race_;
  std::uint64_t allocations_ = 0;
  std::uint64_t captures_ = 1;
  Stream capture_origin_{};  ///< The stream that the latest capture began on.
};

}  // namespace torch_pool
