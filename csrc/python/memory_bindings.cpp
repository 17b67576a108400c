// The classes that users hold directly. Their destructors may wait for the device or take a pool's
// lock, so those release the GIL too.

#include "memory/context.h"
#include "memory/device_ptr.h"
#include "memory/fixed_pool.h"
#include "memory/memory_manager.h"
#include "python/bindings.h"

namespace py = pybind11;

namespace torch_pool {
namespace {

using Handle = std::uintptr_t;
using GuardRef = std::shared_ptr<Guard>;

/// A reference to a Python object that any thread may drop, with or without the GIL.
std::shared_ptr<void> keep(py::object object) {
  if (object.is_none()) return nullptr;
  return {object.release().ptr(), [](PyObject* kept) {
            const py::gil_scoped_acquire gil;
            Py_DECREF(kept);
          }};
}

/// A memoryview also stops a `bytearray` from being resized under a copy.
HostSpan span_of(const py::memoryview& view) {
  const Py_buffer& buffer = *PyMemoryView_GET_BUFFER(view.ptr());
  return {{from_pointer<Address>(buffer.buf), static_cast<Bytes>(buffer.len)}, keep(view)};
}

void bind_manager(py::module_& module) {
  py::class_<MemoryManager>(module, "MemoryManager", py::module_local())
      .def(py::init<GuardRef>())
      .def(
          "allocate",
          [](MemoryManager& m, Bytes size, Handle stream) {
            return raw(m.allocate(size, Stream{stream}));
          },
          ReleaseGil())
      .def(
          "free", [](MemoryManager& m, Handle address) { m.free(Address{address}); }, ReleaseGil())
      .def("close", &MemoryManager::close, ReleaseGil());
}

using PointerClass = py::class_<DevicePtr>;

void bind_pointer_sources(PointerClass& type) {
  type.def_static("allocate",
                  [](const GuardRef& guard, Bytes size, Handle stream, py::object companion) {
                    std::shared_ptr<void> kept = keep(std::move(companion));
                    const py::gil_scoped_release released;
                    return DevicePtr(allocate_device(guard, size, Stream{stream}, std::move(kept)));
                  })
      .def_static("borrow", [](const GuardRef& guard, Handle start, Bytes size, Handle stream,
                               py::object owner) {
        return DevicePtr(std::make_shared<Buffer>(guard, Range{Address{start}, size},
                                                  MemoryKind::device, Stream{stream},
                                                  keep(std::move(owner))));
      });
}

void bind_copies(py::module_& module, PointerClass& type) {
  py::class_<HostSpan>(module, "HostSpan", py::module_local())
      .def(py::init(&span_of))
      .def(py::init([](Handle start, Bytes size, py::object owner) {
        return HostSpan{{Address{start}, size}, keep(std::move(owner))};
      }));
  const auto with_host = [](auto copy) {
    return [copy](const DevicePtr& pointer, const HostSpan& host, Handle stream, bool waits) {
      (pointer.*copy)(host, Stream{stream}, waits ? Completion::wait : Completion::queue);
    };
  };
  type.def("copy_from_host", with_host(&DevicePtr::copy_from_host), ReleaseGil())
      .def("copy_to_host", with_host(&DevicePtr::copy_to_host), ReleaseGil())
      .def(
          "copy_from_device",
          [](const DevicePtr& to, const DevicePtr& from, Bytes size, Handle stream, Handle source) {
            to.copy_from_device(from, size, Stream{stream}, Stream{source});
          },
          ReleaseGil());
}

void bind_pointer(py::module_& module) {
  PointerClass type(module, "DevicePtr", py::module_local(), py::buffer_protocol(),
                    py::release_gil_before_calling_cpp_dtor());
  type.def_property_readonly("address", [](const DevicePtr& p) { return raw(p.range().start); })
      .def_property_readonly("size", [](const DevicePtr& p) { return p.range().size; })
      .def_property_readonly("offset", &DevicePtr::offset)
      .def_property_readonly("stream", [](const DevicePtr& p) { return raw(p.buffer().stream()); })
      .def("shared_count", &DevicePtr::shared_count, ReleaseGil())
      .def("moved_by", &DevicePtr::moved_by)
      .def(
          "use_on",
          [](const DevicePtr& pointer, Handle stream) {
            pointer.buffer().prepare_for(Stream{stream});
            pointer.buffer().note_use(Stream{stream});
          },
          ReleaseGil())
      .def(
          "keep_for", [](const DevicePtr& p, Handle stream) { p.keep_for(Stream{stream}); },
          ReleaseGil())
      .def_buffer([](const DevicePtr& pointer) {
        if (pointer.buffer().kind() == MemoryKind::device) {
          throw WrongKind("the host cannot reach device memory");
        }
        return py::buffer_info(to_pointer<std::uint8_t*>(pointer.range().start),
                               static_cast<py::ssize_t>(pointer.range().size));
      });
  bind_pointer_sources(type);
  bind_copies(module, type);
}

void bind_fixed_pool(py::module_& module) {
  py::class_<FixedPool, std::shared_ptr<FixedPool>>(module, "FixedPool", py::module_local(),
                                                    py::release_gil_before_calling_cpp_dtor())
      .def_static(
          "on_device",
          [](const GuardRef& guard, Bytes size, Handle stream) {
            return std::make_shared<FixedPool>(allocate_device(guard, size, Stream{stream}));
          },
          ReleaseGil())
      .def_static(
          "on_host",
          [](const GuardRef& guard, Bytes size, Handle stream, bool portable, bool mapped,
             bool write_combined) {
            const PinOptions options{portable, mapped, write_combined};
            return std::make_shared<FixedPool>(
                allocate_pinned(guard, size, options, Stream{stream}));
          },
          ReleaseGil())
      .def(
          "allocate",
          [](FixedPool& pool, Bytes size, Handle stream) {
            return DevicePtr(pool.allocate(size, Stream{stream}));
          },
          ReleaseGil())
      .def(
          "usage",
          [](FixedPool& pool) {
            const auto [used, largest_free] = pool.usage();
            return std::pair{used, largest_free};
          },
          ReleaseGil());
}

void bind_stream(py::module_& module) {
  py::class_<OwnedStream, std::shared_ptr<OwnedStream>>(module, "OwnedStream", py::module_local())
      .def("handle", [](const OwnedStream& stream) { return raw(stream.handle()); })
      .def("priority", [](const OwnedStream& stream) { return stream.options().priority; })
      .def("non_blocking", [](const OwnedStream& stream) { return stream.options().non_blocking; })
      .def("synchronize", &OwnedStream::synchronize, ReleaseGil())
      .def("is_destroyed", &OwnedStream::is_destroyed)
      .def("destroy", &OwnedStream::destroy, ReleaseGil());
}

void bind_context(py::module_& module) {
  const auto allocating = [](auto allocate) {
    return [allocate](const Context& context, Bytes size, Handle stream) {
      return DevicePtr(allocate(context.guard(), size, Stream{stream}));
    };
  };
  const auto on_device = [](const GuardRef& guard, Bytes size, Stream stream) {
    return allocate_device(guard, size, stream);
  };
  const auto pinned = [](const GuardRef& guard, Bytes size, Stream stream) {
    return allocate_pinned(guard, size, {}, stream);
  };
  py::class_<Context>(module, "Context", py::module_local())
      .def(py::init([](const GuardRef& guard, std::optional<std::uint8_t> schedule) {
        const py::gil_scoped_release released;
        return std::make_unique<Context>(
            guard, schedule ? std::optional(Schedule{*schedule}) : std::nullopt);
      }))
      .def("handle", [](const Context& context) { return context.driver().context_handle(); })
      .def("schedule", [](const Context& c) { return static_cast<int>(c.driver().schedule()); })
      .def(
          "free_memory", [](const Context& c) { return c.driver().free_memory(); }, ReleaseGil())
      .def("push", [](const Context& context) { context.driver().push_context(); })
      .def("pop", &Context::pop)
      .def(
          "create_stream",
          [](Context& c, int priority, bool non_blocking) {
            return c.create_stream({priority, non_blocking});
          },
          ReleaseGil())
      .def("synchronize", &Context::synchronize, ReleaseGil())
      .def("allocate_device", allocating(on_device), ReleaseGil())
      .def("allocate_host", allocating(pinned), ReleaseGil())
      .def("allocate_unified", allocating(&allocate_unified), ReleaseGil())
      .def("is_closed", &Context::is_closed)
      .def("close", &Context::close, ReleaseGil());
}

}  // namespace

void bind_memory(py::module_& module) {
  bind_manager(module);
  bind_pointer(module);
  bind_fixed_pool(module);
  bind_stream(module);
  bind_context(module);
}

}  // namespace torch_pool
