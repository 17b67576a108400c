// Where a Python program is, for the debugging allocator's messages. The GIL guards all of it.

#include "gate/dispatch.h"
#include "python/bindings.h"

namespace py = pybind11;

namespace torch_pool {
namespace {

struct Line {
  PyObject* code = nullptr;  ///< Null if no line is known.
  int number = 0;

  auto operator<=>(const Line&) const = default;
};

/// Whether a frame only passes a call on: PyTorch's, Triton's, Python's own, or generated code.
bool is_plumbing(py::handle frame) {
  const std::optional<std::string_view> module = module_of(frame);
  if (!module) return true;
  const std::string package(module->substr(0, module->find('.')));
  return package == "torch" || package == "triton" || package == "torch_pool" ||
         py::module_::import("sys").attr("stdlib_module_names").contains(package);
}

/// The innermost of the calling thread's that is no plumbing.
Line current_line() {
  // It keeps each code object, so that no other gets its address.
  static auto* const known = new std::unordered_map<PyObject*, bool>;
  auto frame = py::reinterpret_borrow<py::object>(reinterpret_cast<PyObject*>(PyEval_GetFrame()));
  while (frame) {
    auto* const raw_frame = reinterpret_cast<PyFrameObject*>(frame.ptr());
    auto code =
        py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(PyFrame_GetCode(raw_frame)));
    if (!known->contains(code.ptr())) known->emplace(code.inc_ref().ptr(), is_plumbing(frame));
    if (!known->at(code.ptr())) return {code.ptr(), PyFrame_GetLineNumber(raw_frame)};
    frame =
        py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(PyFrame_GetBack(raw_frame)));
  }
  return {};
}

std::string text_of(Line line) {
  if (line.code == nullptr) return "an unknown line";
  const py::handle code(line.code);
  const py::str text =
      py::str("{}:{} in {}").format(code.attr("co_filename"), line.number, code.attr("co_name"));
  return text.attr("encode")("utf-8", "backslashreplace").cast<std::string>();
}

}  // namespace

std::optional<std::string_view> module_of(py::handle frame) {
  PyObject* const name = PyDict_GetItemString(frame.attr("f_globals").ptr(), "__name__");
  if (name == nullptr || PyUnicode_Check(name) == 0) return std::nullopt;
  return py::handle(name).cast<std::string_view>();
}

const Site& locate_site(Site::Kind kind, std::string_view what) {
  static const Site* const at_exit = new Site{Site::Kind::pointer, "an unknown line"};
  if (Py_IsInitialized() == 0) return *at_exit;
  const py::gil_scoped_acquire gil;
  static auto* const sites = new std::map<std::tuple<Line, bool, Site::Kind, const void*>, Site>;
  // The threads of a backward pass run no Python code, so they name the line that came before.
  static Line latest;
  const Line line = current_line();
  const bool is_after = line.code == nullptr && is_in_backward();
  if (line.code != nullptr) latest = line;
  const std::tuple key{is_after ? latest : line, is_after, kind,
                       static_cast<const void*>(what.data())};
  if (const auto found = sites->find(key); found != sites->end()) return found->second;
  std::string text = (is_after ? "the backward pass after " : "") + text_of(std::get<Line>(key));
  if (!what.empty()) text += " (" + std::string(what) + ")";
  return sites->try_emplace(key, Site{kind, std::move(text)}).first->second;
}

}  // namespace torch_pool
