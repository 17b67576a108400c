#pragma once

#include <optional>

#include "base/units.h"

namespace torch_pool {

/// A size in bytes, or as a share of whichever device it is applied to.
struct Quantity {
  Bytes bytes = 0;
  double share = 0;

  [[nodiscard]] Bytes of(Bytes capacity) const {
    return bytes + static_cast<Bytes>(share * static_cast<double>(capacity));
  }
  bool operator==(const Quantity&) const = default;
};

/// What to do about a request that cannot be met, after the hooks have run.
enum class OomPolicy : std::uint8_t { fail, retry_after_free, wait_and_retry, checkpoint_and_fail };

/// `torch_pool/_core/settings.py` explains and validates these. They may change while a pool is in
/// use.
struct Settings {
  std::optional<Bytes> page_size{};
  std::optional<double> slack{};  ///< Empty to let the time that moves take decide.
  std::optional<Quantity> max_pending{};
  bool fences = true;
  bool virtual_memory = true;
  std::optional<Quantity> budget{};
  std::optional<Quantity> headroom = Quantity{};  ///< Empty for a size that suits the device.
  std::optional<Quantity> spill{};
  std::optional<Quantity> offload{};
  std::optional<bool> recompute{};  ///< Empty to have it whenever `offload` is on.

  // The guard acts on these.
  std::optional<Quantity> reserve{};
  OomPolicy on_oom = OomPolicy::fail;
  double oom_timeout = 60;
  bool cooperate = false;
  std::int32_t priority = 0;

  /// The defaults for a job, which has other libraries beside it. A replay has none.
  [[nodiscard]] static Settings for_a_job() { return {.headroom = std::nullopt}; }
};

}  // namespace torch_pool
