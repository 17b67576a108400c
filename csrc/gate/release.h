#pragma once

#include <torch/version.h>

/// PyTorch's inner interfaces change in every minor release.
#define TP_TORCH_AT_LEAST(minor) (TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= (minor))
