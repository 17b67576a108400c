#include "gate/precision.h"

namespace torch_pool {

void Precision::apply(const Precision& now) const {
  using at::Float32Precision;
  using Reduction = at::CuBLASReductionOption;
  at::Context& context = at::globalContext();
  // Products follow the backend's own setting, unless that would give another precision.
  const auto set_products = [&](at::Float32Backend backend, Float32Precision wanted) {
    context.setFloat32Precision(backend, at::Float32Op::MATMUL, Float32Precision::NONE);
    if (of_products(backend) == wanted) return;
    context.setFloat32Precision(backend, at::Float32Op::MATMUL,
                                wanted == Float32Precision::NONE ? Float32Precision::IEEE : wanted);
  };
  const auto is_reduced = [](Reduction it) {
    return it == Reduction::AllowReducedPrecisionWithSplitK;
  };
  const auto may_split = [](Reduction it) {
    return it != Reduction::DisallowReducedPrecisionDisallowSplitK;
  };

  if (default_type_ != now.default_type_)
    c10::set_default_dtype(c10::scalarTypeToTypeMeta(default_type_));
  if (cuda_ != now.cuda_) set_products(at::Float32Backend::CUDA, cuda_);
  if (cpu_ != now.cpu_) set_products(at::Float32Backend::MKLDNN, cpu_);
  if (half_ != now.half_) context.setAllowFP16ReductionCuBLAS(is_reduced(half_), may_split(half_));
  if (bfloat_ != now.bfloat_)
    context.setAllowBF16ReductionCuBLAS(is_reduced(bfloat_), may_split(bfloat_));
  if (adds_in_half_ != now.adds_in_half_) context.setAllowFP16AccumulationCuBLAS(adds_in_half_);
  if (library_ != now.library_) context.setBlasPreferredBackend(library_);
  if (carveout_ != now.carveout_) context._setSMCarveout_EXPERIMENTAL(carveout_);
}

}  // namespace torch_pool
