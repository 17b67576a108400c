// The guard and the simulated device. Whatever takes a pool's lock releases the GIL
// first, because a tracker that runs under that lock may need the GIL.

#include "arena/thread_state.h"
#include "base/process.h"
#include "guard/guard.h"
#include "offload/offloader.h"
#include "python/bindings.h"
#include "sim/sim_driver.h"

namespace py = pybind11;
using namespace pybind11::literals;

namespace torch_pool {
namespace {

template <typename Call>
auto without_gil(const Call& call) {
  const py::gil_scoped_release released;
  return call();
}

/// The pool, without the blocks that only finished copies were keeping.
Pool& up_to_date(Guard& guard) {
  require_own_process();
  guard.in_flight().collect();
  return guard.pool();
}

py::dict account_of(Guard& guard) {
  const auto [account, activity] = without_gil(
      [&] { return std::pair{up_to_date(guard).account(), guard.pool().stats().activity}; });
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
      .def(
          "host_limit",
          [](Guard& g) {
            return g.pool()
                .settings()
                .offload.value_or(Quantity{})
                .of(g.pool().driver().traits().capacity);
          },
          ReleaseGil())
      .def("account", &account_of)
      .def(
          "trace_to",
          [](Guard& g, const std::optional<std::string>& path) { record_trace(g.pool(), path); },
          ReleaseGil())
      .def(
          "mark_step", [](Guard& g) { g.pool().observation().mark_step(); }, ReleaseGil())
      .def(
          "order_blocking_streams",
          [](Guard& guard) {
            Driver& driver = guard.pool().driver();
            // Work on the default stream follows and precedes that of every blocking stream.
            std::ignore = record_unless_capturing(driver, driver.null_stream());
          },
          ReleaseGil())
      .def("null_stream",
           [](Guard& g) { return in_forked_child() ? 0 : raw(g.pool().driver().null_stream()); })
      .def("stats",
           [](Guard& g) { return to_python(without_gil([&] { return up_to_date(g).survey(); })); })
      .def(
          "trim", [](Guard& g, std::uintptr_t stream) { up_to_date(g).trim({Stream{stream}}); },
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
          [](Guard& g, double timeout) { return g.wait_if_paused(Seconds(timeout)); },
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
      .def("guard", [](const std::shared_ptr<SimDriver>& device) {
        auto guard = std::make_shared<Guard>(device, Settings::for_a_job(),
                                             Guard::Surroundings{python_runtime()});
        // A thread that asks for the GIL while Python ends would bring the process down.
        const auto leave = [weak = std::weak_ptr(guard)] {
          if (const auto alive = weak.lock())
            without_gil([&] { alive->cooperation().shut_down(); });
        };
        py::module_::import("atexit").attr("register")(py::cpp_function(leave));
        return guard;
      });
}

Tag tag_named(const std::optional<std::string>& name) { return name ? find_tag(*name) : nullptr; }

void bind_leaving_the_device(py::module_& module, GuardClass& type) {
  module.def("exchange_region", [](const std::optional<std::string>& name) {
    const Tag before = std::exchange(this_thread.region, name ? make_tag(*name) : nullptr);
    return before != nullptr ? std::optional(*before) : std::nullopt;
  });
  module.def("exchange_plain", [](bool plain) {
    return std::exchange(this_thread.backing, plain ? Backing::plain : Backing::paged) ==
           Backing::plain;
  });
  type.def(
          "unspill",
          [](Guard& g, std::uintptr_t stream) {
            up_to_date(g);
            return g.offloader().unspill({Stream{stream}});
          },
          ReleaseGil())
      .def(
          "pause",
          [](Guard& g, const std::optional<std::string>& tag, bool keep, std::uintptr_t stream) {
            const auto [released, unmovable] = up_to_date(g).pause(
                tag_named(tag), keep ? Contents::keep : Contents::discard, {Stream{stream}});
            return std::pair{released, unmovable};
          },
          ReleaseGil())
      .def(
          "resume",
          [](Guard& g, const std::optional<std::string>& tag, double timeout,
             std::uintptr_t stream) {
            const Runtime host = python_runtime();
            Deadline deadline(host, Seconds(timeout));
            return up_to_date(g).resume(tag_named(tag), {Stream{stream}},
                                        [&] { return deadline.wait(); });
          },
          ReleaseGil())
      .def("release_pause_memory", [](Guard& g) { g.pool().release_pause_memory(); }, ReleaseGil());
}

}  // namespace

void bind_guard(py::module_& module) {
  GuardClass type(module, "Guard", py::module_local());
  bind_state(type);
  bind_reservations_and_scopes(module, type);
  bind_watching(module, type);
  bind_simulation(module);
  bind_leaving_the_device(module, type);
}

}  // namespace torch_pool
