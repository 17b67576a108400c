#include "gate/marks.h"

#include <c10/core/impl/COW.h>
#include <c10/core/impl/COWDeleter.h>

#include "gate/release.h"

namespace torch_pool {
namespace {

namespace cow = c10::impl::cow;

#if TP_TORCH_AT_LEAST(13)

// The mark is a callback that PyTorch calls once, and then removes.

bool has_mark(c10::StorageImpl& storage) {
  return storage.has_materializer() && !cow::is_cow_data_ptr(storage._mutable_data_ptr_no_checks());
}
bool can_have_mark(c10::StorageImpl& storage) { return !storage.has_materializer(); }
void put_mark_on(c10::StorageImpl& storage) {
  storage.set_materializer([](c10::StorageImpl* /*marked*/) {});
}
void take_mark_off(c10::StorageImpl& storage) { storage.clear_materializer(); }

#else

// The mark makes the storage copy-on-write, with nobody to share its memory. PyTorch then copies
// nothing, and only takes the mark off. The data pointer has the same value throughout.

bool has_mark(c10::StorageImpl& storage) {
  return cow::is_cow_data_ptr(storage._mutable_data_ptr_no_checks());
}
bool can_have_mark(c10::StorageImpl& /*storage*/) { return true; }

void put_mark_on(c10::StorageImpl& storage) {
  c10::DataPtr& pointer = storage._mutable_data_ptr_no_checks();
  auto* const context = new cow::COWDeleterContext(pointer.move_context());
  storage.set_data_ptr_noswap({pointer.get(), context, cow::cow_deleter, pointer.device()});
}

void take_mark_off(c10::StorageImpl& storage) {
  c10::DataPtr& pointer = storage._mutable_data_ptr_no_checks();
  auto* const context = static_cast<cow::COWDeleterContext*>(pointer.get_context());
  auto result = context->decrement_refcount();
  auto* const memory = std::get_if<cow::COWDeleterContext::LastReference>(&result);
  if (memory == nullptr) return context->increment_refcount();  // A lazy clone shares it.
  std::ignore = pointer.release_context();
  const c10::DeleterFnPtr deleter = memory->get_deleter();
  storage.set_data_ptr_noswap({pointer.get(), memory->release(), deleter, pointer.device()});
}

#endif

bool is_free_to_mark(c10::StorageImpl& storage) {
  const c10::DataPtr& pointer = storage._mutable_data_ptr_no_checks();
  return pointer.get() == pointer.get_context() && can_have_mark(storage);
}

class StorageHolder final : public Holder {
 public:
  StorageHolder(c10::StorageImpl& storage, c10::DeleterFnPtr deleter)
      : storage_(c10::intrusive_ptr<c10::StorageImpl>::reclaim_copy(&storage)),
        address_(address_in(storage)),
        deleter_(deleter) {
    put_mark_on(storage);
  }
  StorageHolder(const StorageHolder&) = delete;
  StorageHolder& operator=(const StorageHolder&) = delete;
  ~StorageHolder() override { unmark(); }

  [[nodiscard]] bool is(const void* storage) const override {
    return storage == storage_._unsafe_get_target();
  }

  [[nodiscard]] bool is_marked() override {
    const auto storage = storage_.lock();
    return storage && is_marked(*storage);
  }

  void mark() override {
    const auto storage = storage_.lock();
    if (!storage || address_in(*storage) != address_ || !is_free_to_mark(*storage)) return;
    put_mark_on(*storage);
    was_marked_ = true;
  }

  // A storage that was resized has other memory, and may still have the mark.
  void unmark() override {
    const auto storage = storage_.lock();
    if (std::exchange(was_marked_, false) && storage && has_mark(*storage)) take_mark_off(*storage);
  }

  [[nodiscard]] bool move_to(Address address) override {
    const auto storage = storage_.lock();
    if (!storage || !is_marked(*storage)) return false;
    unmark();
    if (!is_free_to_mark(*storage)) return false;
    void* const pointer = to_pointer(address);
    storage->set_data_ptr_noswap({pointer, pointer, deleter_, storage->device()});
    address_ = address;
    mark();
    return true;
  }

 private:
  [[nodiscard]] bool is_marked(c10::StorageImpl& storage) const {
    return was_marked_ && address_in(storage) == address_ && has_mark(storage);
  }

  c10::weak_intrusive_ptr<c10::StorageImpl> storage_;
  Address address_;
  c10::DeleterFnPtr deleter_;
  bool was_marked_ = true;
};

}  // namespace

std::unique_ptr<Holder> hold_storage(c10::StorageImpl& storage, c10::DeleterFnPtr deleter) {
  if (!storage.resizable() || !is_free_to_mark(storage)) return nullptr;
  return std::make_unique<StorageHolder>(storage, deleter);
}

}  // namespace torch_pool
