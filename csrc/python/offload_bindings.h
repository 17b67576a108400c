#pragma once

#include <pybind11/pybind11.h>

namespace torch_pool {

void bind_offloading(pybind11::module_& module);

}  // namespace torch_pool
