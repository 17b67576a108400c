#include "gate/marks.h"

#include <ATen/core/TensorBase.h>
#include <c10/core/impl/COW.h>
#include <c10/core/impl/COWDeleter.h>

#include "gate/alarm.h"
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

/// The caller has a reference to the owner of the slot, and so that has one to its Python object.
bool is_held_by_python(const c10::impl::PyObjectSlot& slot) {
  return slot.load_pyobj() != nullptr && !slot.has_unique_reference();
}

class StorageHolder final : public Holder {
 public:
  StorageHolder(c10::StorageImpl& storage, c10::DeleterFnPtr deleter)
      : storage_(c10::intrusive_ptr<c10::StorageImpl>::reclaim_copy(&storage)),
        address_(address_in(storage)),
        device_(storage.device()),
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
    if (alarm_.is_set()) return true;
    const auto storage = storage_.lock();
    return storage && was_marked_ && address_in(*storage) == address_ && has_mark(*storage);
  }

  void mark() override {
    const auto storage = storage_.lock();
    kept_.reset();
    if (!storage || address_in(*storage) != address_ || !is_free_to_mark(*storage)) return;
    is_guarded_ ? alarm_.set(*storage) : put_mark_on(*storage);
    was_marked_ = !is_guarded_;
  }

  // A storage that was resized has other memory, and may still have the mark.
  void unmark() override {
    const auto storage = storage_.lock();
    if (std::exchange(was_marked_, false) && storage && has_mark(*storage)) take_mark_off(*storage);
    if (alarm_.is_set() && storage && alarm_.clear(*storage)) kept_ = storage;
  }

  [[nodiscard]] bool move_to(Address address) override {
    const auto storage = storage_.lock();
    if (!is_marked()) return false;
    unmark();
    if (!alarm_.is_set() && !is_free_to_mark(*storage)) return false;
    c10::DataPtr memory(to_pointer(address), to_pointer(address), deleter_, device_);
    alarm_.is_set() ? alarm_.replace_memory(std::move(memory))
                    : storage->set_data_ptr_noswap(std::move(memory));
    address_ = address;
    mark();
    return true;
  }

  void guard(bool is_guarded) override {
    if (is_guarded_ == is_guarded) return;
    const auto storage = storage_.lock();
    const bool was_marked = is_marked();
    unmark();
    is_guarded_ = is_guarded;
    alarm_.replace_memory({});
    kept_.reset();
    if (was_marked) mark();
  }

  [[nodiscard]] bool has_storage() const override { return !storage_.expired(); }

  void note_view(void* view) override {
    const auto tensor = at::TensorBase::wrap_tensor_impl(
        c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>::reclaim_copy(
            static_cast<c10::TensorImpl*>(view)));
    std::erase_if(views_, [](const View& each) { return each.expired(); });
    for (const at::TensorBase* each : {&tensor, tensor.is_view() ? &tensor._base() : &tensor}) {
      if (std::ranges::count(views_, each->unsafeGetTensorImpl(), &View::_unsafe_get_target) == 0) {
        views_.emplace_back(each->getIntrusivePtr());
      }
    }
  }

  [[nodiscard]] bool is_reachable() override {
    const auto storage = storage_.lock();
    if (!storage) return false;
    if (is_held_by_python(*storage->pyobj_slot())) return true;
    // One is the reference above. Autograd has one more for a result that it saves.
    std::size_t known = 2;
    for (const View& each : views_) {
      const auto view = each.lock();
      if (!view || view->unsafe_storage().unsafeGetStorageImpl() != storage.get()) continue;
      if (is_held_by_python(*view->pyobj_slot())) return true;
      ++known;
    }
    return storage.use_count() > known;
  }

 private:
  using View = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;

  c10::weak_intrusive_ptr<c10::StorageImpl> storage_;
  Address address_;
  c10::Device device_;
  c10::DeleterFnPtr deleter_;
  bool was_marked_ = true;  ///< With the plain mark.
  bool is_guarded_ = false;
  Alarm alarm_;
  c10::intrusive_ptr<c10::StorageImpl> kept_;  ///< While it is guarded, and the alarm is off.
  std::vector<View> views_;
};

}  // namespace

std::unique_ptr<Holder> hold_storage(c10::StorageImpl& storage, c10::DeleterFnPtr deleter) {
  if (!storage.resizable() || !is_free_to_mark(storage)) return nullptr;
  return std::make_unique<StorageHolder>(storage, deleter);
}

}  // namespace torch_pool
