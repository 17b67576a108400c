#pragma once

#include "offload/costs.h"
#include "offload/inventory.h"
#include "offload/meter.h"

namespace torch_pool {

/// Copies tensors between the device and the host, on one stream for each way, and puts those
/// copies in order with the job's own work. It decides nothing. Not thread-safe.
///
/// A method that throws `DriverError` leaves every tensor readable at its address.
class Mover {
 public:
  Mover(Pool& pool, Inventory& inventory, Costs& costs, Meter& meter)
      : pool_(pool), driver_(pool.driver()), inventory_(inventory), costs_(costs), meter_(meter) {}
  Mover(const Mover&) = delete;
  Mover& operator=(const Mover&) = delete;
  ~Mover();

  /// Whether events can be recorded on it and waited for, now and later.
  [[nodiscard]] bool can_order(Stream stream) {
    return driver_.is_lasting(stream) && !driver_.is_capturing(stream);
  }

  // A movable tensor that no call is using

  /// Starts to copy it to the host. False if that cannot be done.
  [[nodiscard]] bool send(Tracked& tensor);
  /// It stays after all.
  void keep(Tracked& tensor);
  /// Frees the block of one that is leaving, or else keeps it and returns false.
  [[nodiscard]] bool release(Tracked& tensor);
  /// One that is away moves into its copy, or else loses that and stays away.
  void arrive(Tracked& tensor);

  // Any tensor that is on the host

  /// Gives it a copy of `part`, for use on `stream`. False if there is no room.
  [[nodiscard]] bool fetch(Tracked& tensor, Part part, Stream stream, bool may_spill = false);
  /// From now on, copies of fixed tensors go into a block of this size, where they fit.
  void resize_staging(Bytes size, Stream stream);
  [[nodiscard]] Bytes staging_size() const { return staging_ ? staging_->size() : 0; }
  [[nodiscard]] bool can_stage(Bytes size) const { return staging_ && staging_->find(size); }
  /// Later work on `stream` may use the copy.
  void await(DeviceCopy& copy, Stream stream);

  // Any tensor

  /// Later work on `stream` may use it at its address.
  void await(Tracked& tensor, Stream stream);
  /// Lets go of all that it has here.
  void discard(Tracked& tensor);

  // For replays

  [[nodiscard]] std::shared_ptr<Event> end_of(Stream stream);
  /// A replay reads it on `stream`, which the program knows nothing of.
  void note_replay(Tracked& tensor, Stream stream);
  /// Later work on `stream` may write to it. With no stream, any later work may.
  void follow_replays(Tracked& tensor, std::optional<Stream> stream);
  /// The replaying thread may be in a region, or in a `MemPool`. Then this returns a copy.
  [[nodiscard]] OwnedBlock in_main_pool(OwnedBlock block, Bytes size, Stream stream);

  /// A holder has freed memory that `release` gave it. Safe from any thread.
  void note_freed_on_host(Address address);
  [[nodiscard]] std::vector<Address> take_freed_on_host();
  /// Waits for the device, and gives back what host memory it can. False if that was none.
  bool shrink_host_heap();

  [[nodiscard]] Bytes leaving_bytes() const { return leaving_; }
  /// For copies of fixed tensors, and in copies of those that are away.
  [[nodiscard]] Bytes staged_bytes() const { return staged_; }
  [[nodiscard]] Bytes returning_bytes() const { return returning_; }

 private:
  [[nodiscard]] Stream lane(std::optional<Stream>& stream);
  /// Makes `lane` wait for all queued work on the tensor, and on `streams`. False if it cannot.
  [[nodiscard]] bool follow(Stream lane, const Tracked& tensor, std::vector<Stream> streams);
  void wait(Stream stream, const Event& event);
  /// Null if there is no room.
  [[nodiscard]] std::shared_ptr<DeviceCopy> make_copy(const Tracked& tensor, Part part,
                                                      Stream stream, bool may_spill);

  Pool& pool_;
  Driver& driver_;
  Inventory& inventory_;
  Costs& costs_;
  Meter& meter_;
  std::optional<Stream> out_;
  std::optional<Stream> in_;
  Bytes leaving_ = 0;
  Bytes staged_ = 0;
  Bytes returning_ = 0;
  std::shared_ptr<Staging> staging_;
  std::vector<Range> unsure_;  ///< Freed on the host, but unknown streams may still use them.
  SpinLock freed_mutex_;
  std::vector<Address> freed_on_host_;
};

}  // namespace torch_pool
