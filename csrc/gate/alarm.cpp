#include "gate/alarm.h"

#include <c10/core/impl/COW.h>
#include <c10/core/impl/COWDeleter.h>

#include "gate/device_gate.h"
#include "gate/release.h"

namespace torch_pool {

#if TP_TORCH_AT_LEAST(13)

Alarm::~Alarm() = default;

void Alarm::set(c10::StorageImpl& storage) {
  memory_ = std::move(storage._mutable_data_ptr_no_checks());
  storage.set_data_ptr_noswap({memory_.get(), memory_.device()});
  storage.set_materializer([](c10::StorageImpl* marked) { DeviceGate::expose(*marked); });
}

bool Alarm::clear(c10::StorageImpl& storage) {
  if (storage._mutable_data_ptr_no_checks().get() != memory_.get()) return false;
  storage.clear_materializer();
  storage.set_data_ptr_noswap(std::exchange(memory_, {}));
  return true;
}

#else

namespace {

/// All storages with an alarm seem to share this one, which has no memory and never runs out of
/// references. So PyTorch asks each storage's allocator for a copy before a write.
c10::impl::cow::COWDeleterContext& shared_context() {
  static auto* const context = new c10::impl::cow::COWDeleterContext({nullptr, [](void*) {}});
  return *context;
}

}  // namespace

/// The allocator of a storage with an alarm. Its copy is the storage's own memory.
class Alarm::Tripwire final : public c10::Allocator {
 public:
  explicit Tripwire(c10::StorageImpl& storage)
      : storage_(c10::intrusive_ptr<c10::StorageImpl>::reclaim_copy(&storage)),
        original_(storage.allocator()) {}

  c10::DataPtr allocate(std::size_t size) override {
    shared_context().increment_refcount();  // For the one that is lost if this throws.
    const auto storage = storage_.lock();
    if (storage) DeviceGate::expose(*storage);
    if (!storage || size != storage->nbytes()) return original_->allocate(size);
    c10::DataPtr& own = storage->_mutable_data_ptr_no_checks();
    return std::exchange(own, {own.get(), own.device()});
  }
  void copy_data(void* /*to*/, const void* /*from*/, std::size_t /*size*/) const override {}

  void take_off() {
    const auto storage = storage_.lock();
    if (storage && storage->allocator() == this) storage->set_allocator(original_);
  }

  /// A thread may be about to call it, so it stays for as long as its storage does.
  static void retire(Tripwire* tripwire) {
    static auto* const retired = new std::vector<std::unique_ptr<Tripwire> >;
    static std::mutex mutex;
    tripwire->take_off();
    const std::scoped_lock lock(mutex);
    if (retired->size() == retired->capacity()) {
      std::erase_if(*retired, [](const auto& each) { return each->storage_.expired(); });
      retired->reserve(2 * retired->size());
    }
    retired->emplace_back(tripwire);
  }

 private:
  c10::weak_intrusive_ptr<c10::StorageImpl> storage_;
  c10::Allocator* original_;
};

Alarm::~Alarm() {
  if (tripwire_ != nullptr) Tripwire::retire(tripwire_);
}

void Alarm::set(c10::StorageImpl& storage) {
  if (tripwire_ == nullptr) tripwire_ = new Tripwire(storage);
  memory_ = std::move(storage._mutable_data_ptr_no_checks());
  shared_context().increment_refcount();
  storage.set_allocator(tripwire_);
  storage.set_data_ptr_noswap(
      {memory_.get(), &shared_context(), c10::impl::cow::cow_deleter, memory_.device()});
}

bool Alarm::clear(c10::StorageImpl& storage) {
  tripwire_->take_off();
  c10::DataPtr& pointer = storage._mutable_data_ptr_no_checks();
  if (pointer.get() != memory_.get()) return false;
  std::ignore = pointer.release_context();
  storage.set_data_ptr_noswap(std::exchange(memory_, {}));
  return true;
}

#endif

}  // namespace torch_pool
