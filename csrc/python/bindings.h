#pragma once

#include <pybind11/functional.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "base/runtime.h"
#include "debug/site.h"
#include "pool/pool.h"

namespace torch_pool {

using ReleaseGil = pybind11::call_guard<pybind11::gil_scoped_release>;

/// Some settings with new values. Applying it needs no GIL.
using SettingsChange = std::function<void(Settings&)>;

/// `given` maps names to values that `torch_pool/_core/settings.py` has checked.
SettingsChange change_from(const pybind11::dict& given);
Settings with_change(Settings settings, const pybind11::dict& given);

/// The fields of `torch_pool.Stats`, except the device.
pybind11::dict to_python(const Stats& stats);

/// The fields of `torch_pool.OomInfo`.
pybind11::dict to_python(const Shortage& shortage);

inline std::optional<Bytes> budget_in(const Account& account) {
  return account.budget == kUnlimited ? std::nullopt : std::optional(account.budget);
}

/// Python's warnings, collector and signals.
Runtime python_runtime();
/// Its `begin_waiting` and `pause`.
std::shared_ptr<void> begin_interruptible_wait();
void interruptible_sleep(Seconds time);
/// Its `team`.
std::uint64_t distributed_team();
/// Its `let_others_run` and `while_others_sleep`.
void let_others_run(const std::function<void()>& step);
bool while_others_sleep(const std::function<void()>& step, bool insists);

/// Ends the trace that the pool is recording, if any, and begins one in `path`, if given.
void record_trace(Pool& pool, const std::optional<std::string>& path);

/// From now on, the gate hears of each pointer that Python code takes.
void watch_pointers();
/// The same for the debugging allocators, of each wait. It needs a CUDA build of PyTorch.
void watch_waits();
/// The name of the module that a Python frame runs in. Generated code may have none.
std::optional<std::string_view> module_of(pybind11::handle frame);
/// The line of the program that the calling thread is at. `what` must never be destroyed.
const Site& locate_site(Site::Kind kind, std::string_view what);
/// Throws one of torch_pool's errors in a form that passes through PyTorch's own code.
[[noreturn]] void raise_in_python(const char* name, const std::string& message);

void bind_settings(pybind11::module_& module);
void bind_errors();
void bind_guard(pybind11::module_& module);
void bind_offloading(pybind11::module_& module);
void bind_debugging(pybind11::module_& module);
void bind_memory(pybind11::module_& module);
void bind_traces(pybind11::module_& module);
void bind_steps(pybind11::module_& module);
void bind_turns(pybind11::module_& module);
void bind_object_search(pybind11::module_& module);
/// Everything that needs a CUDA build of PyTorch.
void bind_cuda(pybind11::module_& module);

}  // namespace torch_pool
