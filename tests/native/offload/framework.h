#pragma once

#include <set>

#include "base/on_exit.h"
#include "guard/guard.h"
#include "offload/offloader.h"
#include "rig.h"

namespace torch_pool::testing {

/// Stands in for PyTorch: storages that can be marked, and operators that go through the gate.
class Framework : public Gate {
 public:
  struct Storage {
    Address address{};
    Bytes size = 0;
    std::uint64_t name = 0;
    bool is_marked = false;
    bool is_guarded = false;
    bool is_reachable = false;
  };
  using Tensor = std::shared_ptr<Storage>;

  /// Gets the address of each tensor that is read, written and made, in that order.
  using Replay = std::function<void(const std::vector<Address>&)>;

  struct Operator {
    Forecast::Key action = 1;
    Stream stream{};
    std::vector<Tensor> reads{};
    std::vector<Tensor> writes{};
    std::vector<Bytes> makes{};
    bool takes_lists = false;
    Forecast::Key anchor = 0;
    Replay replay{};  ///< Empty unless it can run again.
  };
  /// Gets the address of each tensor that is read, written and made, in that order, and the
  /// results.
  using Kernels = std::function<void(const std::vector<Address>&, const std::vector<Tensor>&)>;

  Framework(Bytes capacity, const Settings& settings)
      : device(std::make_shared<SimDriver>(device_of(capacity))), guard(device, settings, {}) {
    device->set_lagging(true);
    offloader().set_gate(*this);
  }

  [[nodiscard]] Offloader& offloader() { return guard.offloader(); }
  [[nodiscard]] Pool& pool() { return guard.pool(); }

  [[nodiscard]] Tensor allocate(Bytes size, Stream stream) {
    const Address address = pool().allocate({size, {stream}}).block.start;
    return {new Storage{address, size, ++names_}, [this](Storage* pointer) {
              const std::unique_ptr<Storage> storage(pointer);
              let_go(storage->address);
            }};
  }

  std::vector<Tensor> run(const Operator& op, const Kernels& kernels) {
    Call call{.name = "test", .action = op.action, .stream = op.stream, .anchor = op.anchor};
    call.first_serial = Inventory::next_serial();
    call.reads_device = !op.reads.empty();
    std::vector<Tensor> all = op.reads;
    all.insert(all.end(), op.writes.begin(), op.writes.end());
    for (std::size_t at = 0; at < all.size(); ++at) {
      call.all_bytes += all[at]->size;
      call.operands.push_back(operand_of(all[at], at >= op.reads.size(), op.takes_lists));
    }
    std::vector<Operand> results;
    const OnExit abandon([&] { offloader().abandon(call); });
    offloader().begin(call);
    std::vector<Address> addresses;
    for (std::size_t at = 0; at < all.size(); ++at) {
      const Operand& operand = call.operands[at];
      addresses.push_back(operand.copy ? operand.substitute : all[at]->address);
    }
    std::vector<Tensor> made;
    for (const Bytes size : op.makes) {
      addresses.push_back(made.emplace_back(allocate(size, op.stream))->address);
      results.push_back(operand_of(made.back(), true, op.takes_lists));
    }
    kernels(addresses, made);
    if (op.replay && offloader().keeps_recipes()) {
      call.needs_gradients = true;
      call.recipe = std::make_unique<Again>(pool(), op);
      if (op.makes.empty()) results.push_back(operand_of(op.writes.front(), true, false));
    }
    offloader().end(call, results);
    return made;
  }

  /// As Python's `data_ptr()` does.
  Address take_pointer(const Tensor& tensor) {
    offloader().expose(tensor->address);
    known_.insert(tensor->address);
    tensor->is_marked = false;
    return tensor->address;
  }

  /// As an extension does, which only the mark shows.
  Address take_pointer_unseen(const Tensor& tensor) {
    if (tensor->is_guarded) offloader().expose(tensor->address);
    tensor->is_marked = false;
    return tensor->address;
  }

  /// As Triton's launcher does.
  Address take_pointer_to_launch(const Tensor& tensor, Stream stream) {
    if (!is_up) return take_pointer(tensor);
    offloader().note_launch(operand_of(tensor, true, false), stream);
    return tensor->address;
  }

  void raise() override { is_up = true; }
  void lower() override { is_up = false; }
  [[nodiscard]] std::unique_ptr<Holder> hold(void* storage) override {
    return std::make_unique<Held>(*this, *static_cast<const std::weak_ptr<Storage>*>(storage));
  }
  [[nodiscard]] bool may_know(const void* /*storage*/, Address block) override {
    return known_.contains(block);
  }
  [[nodiscard]] std::vector<Address> workspaces() override { return kept_by_libraries; }

  std::shared_ptr<SimDriver> device;
  bool is_up = false;
  std::vector<Address> kept_by_libraries;

 private:
  class Again final : public Recipe {
   public:
    Again(Pool& pool, const Operator& op)
        : pool_(pool), stream_(op.stream), makes_(op.makes), replay_(op.replay) {}

    [[nodiscard]] bool overwrites_all() const override { return false; }
    [[nodiscard]] std::vector<OwnedBlock> run(std::span<const Address> operands) const override {
      std::vector<Address> addresses(operands.begin(), operands.end());
      std::vector<OwnedBlock> made;
      for (const Bytes size : makes_) {
        addresses.push_back(pool_.allocate({size, {stream_}}).block.start);
        made.emplace_back(to_pointer(addresses.back()),
                          [&pool = pool_](void* it) { pool.free(from_pointer<Address>(it)); });
      }
      replay_(addresses);
      made.resize(std::max<std::size_t>(made.size(), 1));
      return made;
    }

   private:
    Pool& pool_;
    Stream stream_;
    std::vector<Bytes> makes_;
    Replay replay_;
  };

  class Held final : public Holder {
   public:
    Held(Framework& owner, const std::weak_ptr<Storage>& storage)
        : owner_(owner), identity_(&storage), storage_(storage) {
      set_mark(true);
    }
    [[nodiscard]] bool is(const void* storage) const override { return storage == identity_; }
    [[nodiscard]] bool is_marked() override {
      const Tensor tensor = storage_.lock();
      return tensor && tensor->is_marked;
    }
    void mark() override { set_mark(true); }
    void unmark() override { set_mark(false); }
    [[nodiscard]] bool move_to(Address address) override {
      if (!is_marked()) return false;
      owner_.let_go(std::exchange(storage_.lock()->address, address));
      return true;
    }
    void guard(bool is_guarded) override {
      const Tensor tensor = storage_.lock();
      if (tensor) tensor->is_guarded = is_guarded;
      kept_ = is_guarded ? tensor : nullptr;
    }
    [[nodiscard]] bool has_storage() const override {
      return storage_.use_count() > (kept_ ? 1 : 0);
    }
    void note_view(void* /*view*/) override {}
    [[nodiscard]] bool is_reachable() override {
      const Tensor tensor = storage_.lock();
      return tensor && tensor->is_reachable;
    }

   private:
    void set_mark(bool is_marked) {
      if (const Tensor tensor = storage_.lock()) tensor->is_marked = is_marked;
    }

    Framework& owner_;
    const void* identity_;
    std::weak_ptr<Storage> storage_;
    Tensor kept_;
  };

  [[nodiscard]] Operand operand_of(const Tensor& tensor, bool is_written, bool is_in_list) {
    std::weak_ptr<Storage>& identity = identities_[tensor->name] = tensor;
    return {&identity, tensor->address, {0, tensor->size}, is_written, is_in_list};
  }

  void let_go(Address address) {
    if (!pool().free(address)) offloader().note_freed_on_host(address);
  }

  std::uint64_t names_ = 0;
  std::map<std::uint64_t, std::weak_ptr<Storage>> identities_;
  std::set<Address> known_;

 public:
  Guard guard;  ///< Last, because its offloader uses the members above until it is gone.
};

}  // namespace torch_pool::testing
