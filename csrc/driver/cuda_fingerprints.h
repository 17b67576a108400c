#pragma once

#include <mutex>

#include "driver/cuda_api.h"
#include "driver/stream_calls.h"

namespace torch_pool {

/// Hashes device memory at the speed of that memory. Safe from any thread, which must have the
/// device's context current.
///
/// The hash is NH, as in UMAC: the sum of the 128-bit products of pairs of words, each with a key
/// added that depends on its place. Two different contents agree about once in 2^64 choices of key.
class CudaFingerprints {
 public:
  [[nodiscard]] std::vector<Fingerprint> take(CUstream stream, std::span<const Range> ranges);

 private:
  struct Tables;

  /// The kernel and its tables stay for as long as the context does.
  void load();

  const CudaApi& api_ = CudaApi::get();
  std::mutex mutex_;
  CUfunction kernel_ = nullptr;
  Tables* tables_ = nullptr;
  std::uint64_t key_ = 0;
};

}  // namespace torch_pool
