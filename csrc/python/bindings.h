#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "pool/stats.h"

namespace torch_pool {

using ReleaseGil = pybind11::call_guard<pybind11::gil_scoped_release>;

/// The fields of `torch_pool.Stats`, except the device.
pybind11::dict to_python(const Stats& stats);

/// Everything that needs a CUDA build of PyTorch.
void bind_cuda(pybind11::module_& module);

}  // namespace torch_pool
