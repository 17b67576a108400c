#include <map>

#include "python/bindings.h"

namespace py = pybind11;
using namespace pybind11::literals;

namespace torch_pool {
namespace {

using FieldReader = SettingsChange (*)(py::handle);

template <auto kField>
SettingsChange read_field(py::handle value) {
  using Value = std::remove_reference_t<decltype(Settings{}.*kField)>;
  return [typed = value.cast<Value>()](Settings& settings) { settings.*kField = typed; };
}

}  // namespace

SettingsChange change_from(const py::dict& given) {
  static const std::map<std::string, FieldReader> readers{
      {"page_size", read_field<&Settings::page_size>},
      {"slack", read_field<&Settings::slack>},
      {"max_pending", read_field<&Settings::max_pending>},
      {"fences", read_field<&Settings::fences>},
      {"virtual_memory", read_field<&Settings::virtual_memory>},
      {"budget", read_field<&Settings::budget>},
      {"headroom", read_field<&Settings::headroom>},
      {"spill", read_field<&Settings::spill>},
      {"offload", read_field<&Settings::offload>},
      {"recompute", read_field<&Settings::recompute>},
      {"reserve", read_field<&Settings::reserve>},
      {"on_oom", read_field<&Settings::on_oom>},
      {"oom_timeout", read_field<&Settings::oom_timeout>},
      {"cooperate", read_field<&Settings::cooperate>},
      {"priority", read_field<&Settings::priority>},
  };
  std::vector<SettingsChange> changes;
  for (const auto& [name, value] : given) changes.push_back(readers.at(py::str(name))(value));
  return [changes](Settings& settings) {
    for (const SettingsChange& change : changes) change(settings);
  };
}

Settings with_change(Settings settings, const py::dict& given) {
  change_from(given)(settings);
  return settings;
}

void bind_settings(py::module_& module) {
  py::class_<Quantity>(module, "Quantity", py::module_local())
      .def(py::init<Bytes, double>(), "bytes"_a, "share"_a);
  py::enum_<OomPolicy>(module, "OomPolicy", py::module_local())
      .value("fail", OomPolicy::fail)
      .value("retry_after_free", OomPolicy::retry_after_free)
      .value("wait_and_retry", OomPolicy::wait_and_retry)
      .value("checkpoint_and_fail", OomPolicy::checkpoint_and_fail);
}

}  // namespace torch_pool
