// What `torch_pool/_offloading` needs from a pool.

#include "python/offload_bindings.h"

#include <c10/core/StorageImpl.h>
#include <c10/core/impl/COW.h>

#include "base/process.h"
#include "guard/guard.h"
#include "python/bindings.h"

namespace py = pybind11;

namespace torch_pool {
namespace {

/// One guard's pool, for as long as Python needs it.
struct Offloading {
  std::shared_ptr<Guard> guard;

  [[nodiscard]] Pool& pool() const { return guard->pool(); }
};

/// A copy to or from a block that was allocated for it. The block must outlive this.
class Transfer {
 public:
  Transfer(Pool& pool, std::shared_ptr<Event> end, Address block, Stream stream)
      : pool_(pool), end_(std::move(end)), block_(block), stream_(stream) {}
  Transfer(const Transfer&) = delete;
  Transfer& operator=(const Transfer&) = delete;
  /// The block's stream must not reuse it while the copy is still under way.
  ~Transfer() {
    if (in_forked_child() || is_awaited_) return;
    Driver& driver = pool_.driver();
    driver.attempt([&] {
      const bool can_wait = driver.is_lasting(stream_) && !driver.is_capturing(stream_);
      can_wait ? driver.stream_wait(stream_, end_->handle()) : end_->host_wait();
    });
  }

  /// Later work on `stream` waits for the copy, and may use the block.
  void join(Stream stream) {
    if (stream == stream_ && is_awaited_) return;
    pool_.driver().stream_wait(stream, end_->handle());
    if (stream == stream_) {
      is_awaited_ = true;
    } else {
      pool_.record_stream(block_, pool_.driver(), stream);
    }
  }

 private:
  Pool& pool_;
  std::shared_ptr<Event> end_;
  Address block_;
  Stream stream_;
  bool is_awaited_ = false;
};

using OffloadingClass = py::class_<Offloading>;
using Numbers = std::vector<std::uintptr_t>;

std::vector<Address> addresses_of(const Numbers& numbers) {
  std::vector<Address> addresses(numbers.size());
  std::ranges::transform(numbers, addresses.begin(), [](auto number) { return Address{number}; });
  return addresses;
}

/// The calls that swap pages keep the GIL, so that no other Python thread starts to use them.
void bind_demotion(OffloadingClass& type) {
  type.def("demote",
           [](Offloading& self, const Numbers& cold, Bytes size, std::uintptr_t stream) {
             return self.pool().demotion().demote(addresses_of(cold), size, {Stream{stream}});
           })
      .def("arrange",
           [](Offloading& self, const Numbers& cold, Bytes size, std::uintptr_t stream) {
             return self.pool().demotion().arrange(addresses_of(cold), size, {Stream{stream}});
           })
      .def("demote_any",
           [](Offloading& self, Bytes size, std::uintptr_t stream) {
             return self.pool().demotion().demote_any(size, true, {Stream{stream}});
           })
      .def(
          "synchronize", [](Offloading& self) { return self.pool().synchronize(); }, ReleaseGil())
      .def(
          "on_host",
          [](Offloading& self, const Numbers& blocks) {
            std::vector<Bytes> sizes;
            for (const Address block : addresses_of(blocks)) {
              sizes.push_back(self.pool().demotion().on_host(block));
            }
            return sizes;
          },
          ReleaseGil())
      .def(
          "release_host_memory",
          [](Offloading& self, std::uintptr_t stream) {
            self.pool().demotion().release_spare_host_pages({Stream{stream}});
          },
          ReleaseGil())
      .def(
          "shrink_to_budget",
          [](Offloading& self, std::uintptr_t stream) {
            self.pool().shrink_to_budget({Stream{stream}});
          },
          ReleaseGil())
      .def("set_shedder", [](Offloading& self, const std::function<bool(Bytes, bool)>& shed) {
        self.pool().set_shedder(
            [shed](Bytes size, ShedFor reason) { return shed(size, reason == ShedFor::budget); });
      });
}

using Number = std::uintptr_t;

void bind_async_copies(py::module_& module, OffloadingClass& type) {
  using Copy = AsyncCopier::Copy;
  const py::class_<Copy, std::shared_ptr<Copy>> copy(module, "Parcel", py::module_local());
  type.def(
          "can_send",
          [](Offloading& self, Number at) { return self.pool().copier().can_send(Address{at}); },
          ReleaseGil())
      .def(
          "send",
          [](Offloading& self, Number block, Bytes size, Number stream) {
            return self.pool().copier().send(Address{block}, size, Stream{stream});
          },
          ReleaseGil(), py::keep_alive<0, 1>())
      .def(
          "await_sent",
          [](Offloading& self, const Copy& sent, Number block, Number stream) {
            self.pool().copier().await_sent(sent, Address{block}, Stream{stream});
          },
          ReleaseGil())
      .def(
          "fetch",
          [](Offloading& self, const Copy& from, Number to, Number stream, py::handle /*owner*/) {
            const auto end = self.pool().copier().fetch(from, Address{to}, Stream{stream});
            return std::make_unique<Transfer>(self.pool(), end, Address{to}, Stream{stream});
          },
          ReleaseGil(), py::keep_alive<0, 1>(), py::keep_alive<0, 5>());
}

/// The last argument of each owns the block on the device.
void bind_copies(py::module_& module, OffloadingClass& type) {
  py::class_<Transfer>(module, "Transfer", py::module_local())
      .def("join", [](Transfer& self, Number stream) { self.join(Stream{stream}); }, ReleaseGil());
  const auto bind = [&](const char* name, auto copy, bool is_inward) {
    type.def(
        name,
        [=](Offloading& self, Number to, Number from, Bytes size, Number stream,
            py::handle /*owner*/) {
          const auto end =
              (self.pool().copier().*copy)(Address{to}, {Address{from}, size}, Stream{stream});
          return std::make_unique<Transfer>(self.pool(), end, Address{is_inward ? to : from},
                                            Stream{stream});
        },
        ReleaseGil(), py::keep_alive<0, 1>(), py::keep_alive<0, 6>());
  };
  bind("copy_in", &AsyncCopier::copy_in, true);
  bind("copy_out", &AsyncCopier::copy_out, false);
}

void bind_overflow(OffloadingClass& type) {
  const auto forward = [&](const char* name, auto method) {
    type.def(
        name, [method](Offloading& self) { return (self.pool().overflow().*method)(); },
        ReleaseGil());
  };
  forward("measure_room", &Overflow::measure_room);
  forward("take_rise", &Overflow::take_rise);
  forward("start_again", &Overflow::start_again);
  forward("note_relapse", &Overflow::note_relapse);
  type.def(
      "bytes_spilled", [](Offloading& self) { return self.pool().stats().activity.bytes_spilled; },
      ReleaseGil());
  forward("need", &Overflow::need);
  forward("host_bytes", &Overflow::on_host);
  type.def(
          "note",
          [](Offloading& self, Bytes away, Bytes sendable, Bytes optional) {
            return in_forked_child() ? 0 : self.pool().overflow().note({away, sendable, optional});
          },
          ReleaseGil())
      .def(
          "close_step",
          [](Offloading& self) {
            const auto [in_all, demoted] = self.pool().overflow().close_step();
            return std::pair{in_all, demoted};
          },
          ReleaseGil())
      .def(
          "note_shortage",
          [](Offloading& self, Bytes size) { return self.pool().overflow().note_shortage(size); },
          ReleaseGil());
}

/// `handle` is a storage's `_cdata`.
c10::StorageImpl& storage_at(std::uintptr_t handle) {
  return *to_pointer<c10::StorageImpl*>(Address{handle});
}

void bind_storages(py::module_& module) {
  // Every view of each storage then uses the other's memory.
  module.def("swap_storages", [](std::uintptr_t first, std::uintptr_t second) {
    std::swap(storage_at(first).mutable_data_ptr(), storage_at(second).mutable_data_ptr());
  });
  // Marks it as copy-on-write, and returns whether it had that mark still. It shares its memory
  // with no other, so PyTorch only takes the mark off when it hands out a pointer to write through.
  module.def("mark_storage", [](std::uintptr_t handle) {
    c10::StorageImpl& storage = storage_at(handle);
    if (c10::impl::cow::is_cow_data_ptr(storage.data_ptr())) return true;
    c10::impl::cow::lazy_clone_storage(storage);
    return false;
  });
  // Python's own `data_ptr()` would take the mark off.
  module.def("address_of_storage", [](std::uintptr_t handle) {
    return from_pointer<std::uintptr_t>(storage_at(handle).data());
  });
}

}  // namespace

void bind_offloading(py::module_& module) {
  OffloadingClass type(module, "Offloading", py::module_local());
  type.def(py::init<std::shared_ptr<Guard>>())
      .def(
          "host_limit",
          [](Offloading& self) {
            return self.pool()
                .settings()
                .offload.value_or(Quantity{})
                .of(self.pool().driver().traits().capacity);
          },
          ReleaseGil());
  bind_demotion(type);
  bind_copies(module, type);
  bind_async_copies(module, type);
  bind_overflow(type);
  bind_storages(module);
}

}  // namespace torch_pool
