#pragma once

#include <ATen/Context.h>

namespace torch_pool {

/// The settings of the process that decide which bits an operator gives.
class Precision {
 public:
  /// Changes those that differ from `now`.
  void apply(const Precision& now) const;
  bool operator==(const Precision&) const = default;

 private:
  [[nodiscard]] static at::Float32Precision of_products(at::Float32Backend backend) {
    return at::globalContext().float32Precision(backend, at::Float32Op::MATMUL);
  }

  c10::ScalarType default_type_ = c10::get_default_dtype_as_scalartype();
  at::Float32Precision cuda_ = of_products(at::Float32Backend::CUDA);
  at::Float32Precision cpu_ = of_products(at::Float32Backend::MKLDNN);
  at::CuBLASReductionOption half_ = at::globalContext().allowFP16ReductionCuBLAS();
  at::CuBLASReductionOption bfloat_ = at::globalContext().allowBF16ReductionCuBLAS();
  bool adds_in_half_ = at::globalContext().allowFP16AccumulationCuBLAS();
  at::BlasBackend library_ = at::globalContext().blasPreferredBackend();
  std::optional<std::int32_t> carveout_ = at::globalContext()._SMCarveout_EXPERIMENTAL();
};

}  // namespace torch_pool
