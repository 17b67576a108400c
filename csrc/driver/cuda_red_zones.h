#pragma once

#include <atomic>
#include <mutex>

#include "driver/cuda_api.h"
#include "driver/red_zone_calls.h"

namespace torch_pool {

/// The kernels behind `RedZoneCalls`. Safe from any thread, which must have the device's context
/// current in order to launch one.
class CudaRedZones {
 public:
  void paint(CUstream stream, RedZones zones);
  void check(CUstream stream, std::span<const RedZones> all);
  [[nodiscard]] std::optional<Damage> take_damage();

 private:
  struct Reports;

  /// The kernels and their reports stay for as long as the context does.
  void load();

  const CudaApi& api_ = CudaApi::get();
  std::mutex mutex_;  ///< For loading, and for taking reports.
  CUfunction paint_ = nullptr;
  CUfunction check_ = nullptr;
  std::atomic<Reports*> reports_{nullptr};
};

}  // namespace torch_pool
