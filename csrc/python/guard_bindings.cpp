// The guard, the memory manager and the simulated device. Whatever takes a pool's lock releases the
// GIL first, because another thread may hold that lock for a long time.

#include <pybind11/functional.h>

#include "base/process.h"
#include "driver/sim_driver.h"
#include "memory/memory_manager.h"
#include "python/bindings.h"

namespace py = pybind11;
using namespace pybind11::literals;

namespace torch_pool {
namespace {

template <typename Call>
auto without_gil(const Call& call) {
  const py::gil_scoped_release released;
  return call();
}

py::dict account_of(Guard& guard) {
  const auto [account, activity] =
      without_gil([&] { return std::pair{guard.pool().account(), guard.pool().stats().activity}; });
  return py::dict("budget"_a = budget_in(account), "reserved_bytes"_a = account.reserved,
                  "headroom_bytes"_a = account.headroom, "used_bytes"_a = account.used(),
                  "held_bytes"_a = account.held, "device_free_bytes"_a = account.device_free,
                  "pressure"_a = static_cast<int>(PressureScale(account).level(account.used())),
                  "oom_count"_a = activity.failures, "hooks_run"_a = guard.recovery().hooks_run());
}

using GuardClass = py::class_<Guard, std::shared_ptr<Guard>>;

void bind_state(GuardClass& type) {
  type.def_property_readonly("capacity",
                             [](Guard& g) { return g.pool().driver().traits().capacity; })
      .def("configure",
           [](Guard& guard, const py::dict& given, std::uintptr_t stream) {
             const SettingsChange change = change_from(given);
             without_gil([&] { guard.configure(change, Stream{stream}); });
           })
      .def(
          "policy", [](Guard& g) { return g.pool().settings().on_oom; }, ReleaseGil())
      .def(
          "budget",
          [](Guard& g) -> std::optional<Bytes> {
            const std::optional<Quantity> budget = g.pool().settings().budget;
            if (!budget) return std::nullopt;
            return budget->of(g.pool().driver().traits().capacity);
          },
          ReleaseGil())
      .def("account", &account_of)
      .def("stats",
           [](Guard& g) { return to_python(without_gil([&] { return g.pool().survey(); })); })
      .def(
          "trim", [](Guard& g, std::uintptr_t stream) { g.pool().trim({Stream{stream}}); },
          ReleaseGil())
      .def("last_oom", [](Guard& guard) -> py::object {
        const std::optional<Shortage> shortage = guard.last_oom();
        return shortage ? py::object(to_python(*shortage)) : py::none();
      });
}

void bind_reservations_and_scopes(py::module_& module, GuardClass& type) {
  const py::class_<Reservations::Id> reservation(module, "ReservationId", py::module_local());
  const py::class_<Scopes::Id> scope(module, "ScopeId", py::module_local());
  type.def(
          "reserve",
          [](Guard& guard, Bytes size, double timeout, std::uintptr_t stream) {
            return guard.reservations().make(size, Seconds(timeout), Stream{stream});
          },
          ReleaseGil())
      .def("reserved", [](Guard& g, Reservations::Id id) { return g.reservations().size_of(id); })
      .def(
          "release",
          [](Guard& guard, std::optional<Reservations::Id> id, std::uintptr_t stream) {
            if (!in_forked_child()) guard.reservations().release(id, Stream{stream});
          },
          ReleaseGil())
      .def(
          "open_scope", [](Guard& g) { return g.scopes().open(); }, ReleaseGil())
      .def(
          "read_scope",
          [](Guard& guard, Scopes::Id id) {
            const auto [start, current, peak] = guard.scopes().read(id);
            return std::tuple{start, current, peak};
          },
          ReleaseGil())
      .def("close_scope", [](Guard& g, Scopes::Id id) { g.scopes().close(id); }, ReleaseGil());
}

void bind_watching(py::module_& module, GuardClass& type) {
  py::class_<OomHook, std::shared_ptr<OomHook>>(module, "OomHook", py::module_local())
      .def(py::init<std::function<void()>, int, Bytes, Bytes>());
  type.def("add_hook",
           [](Guard& g, const std::shared_ptr<OomHook>& hook) { g.recovery().add(hook); })
      .def("remove_hook", [](Guard& g, const OomHook& hook) { g.recovery().remove(hook); })
      .def("start_listening", &Guard::start_listening, ReleaseGil())
      .def("stop_listening", &Guard::stop_listening, ReleaseGil())
      .def(
          "next_pressure",
          [](Guard& guard) {
            const std::optional<Pressure> level = guard.next_pressure();
            return level ? std::optional(static_cast<int>(*level)) : std::nullopt;
          },
          ReleaseGil())
      .def(
          "start_watchdog",
          [](Guard& g, Bytes threshold, double interval) {
            g.start_watchdog(threshold, Seconds(interval));
          },
          ReleaseGil())
      .def("stop_watchdog", &Guard::stop_watchdog)
      .def("is_paused", &Guard::is_paused)
      .def(
          "wait_if_paused",
          [](Guard& g, double timeout) { return g.wait_if_paused(Seconds(timeout)); }, ReleaseGil())
      .def(
          "shut_down",
          [](Guard& g) {
            if (!in_forked_child()) g.shut_down();
          },
          ReleaseGil());
}

void bind_simulation(py::module_& module) {
  py::class_<SimDriver, std::shared_ptr<SimDriver>>(module, "SimDriver", py::module_local())
      .def(py::init([](Bytes capacity) {
        return std::make_shared<SimDriver>(DeviceTraits{.capacity = capacity});
      }))
      .def("free_memory", &SimDriver::free_memory)
      .def("neighbour", &SimDriver::neighbour)
      .def("set_neighbour", &SimDriver::set_neighbour)
      .def("guard", [](const std::shared_ptr<SimDriver>& device, const py::dict& given) {
        return std::make_shared<Guard>(device, with_change(Settings::for_a_job(), given),
                                       Guard::Surroundings{python_host()});
      });
}

void bind_manager(py::module_& module) {
  py::class_<MemoryManager>(module, "MemoryManager", py::module_local())
      .def(py::init<std::shared_ptr<Guard>>())
      .def(
          "allocate",
          [](MemoryManager& manager, Bytes size, std::uintptr_t stream) {
            return raw(manager.allocate(size, Stream{stream}));
          },
          ReleaseGil())
      .def(
          "free", [](MemoryManager& m, std::uintptr_t address) { m.free(Address{address}); },
          ReleaseGil())
      .def("close", &MemoryManager::close, ReleaseGil());
}

}  // namespace

void bind_guard(py::module_& module) {
  GuardClass type(module, "Guard", py::module_local());
  bind_state(type);
  bind_reservations_and_scopes(module, type);
  bind_watching(module, type);
  bind_simulation(module);
  bind_manager(module);
}

}  // namespace torch_pool
