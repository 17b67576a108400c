#pragma once

#include <memory>
#include <mutex>

#include "share/handle.h"
#include "share/keeper.h"

namespace torch_pool {

/// Makes shares available to other processes. Safe from any thread.
class Offers {
 public:
  /// `runtime` must outlive this and the pools.
  explicit Offers(const ShareRuntime& runtime) : runtime_(runtime) {}
  Offers(const Offers&) = delete;
  Offers& operator=(const Offers&) = delete;
  ~Offers();

  /// From now on a receiver can open the share with no help from this process. Throws `Error`.
  [[nodiscard]] ShareHandle offer(Exports& exports, Share share);

 private:
  /// Starts one at the first call, and another if that was killed.
  [[nodiscard]] std::shared_ptr<Keeper> running_keeper();

  const ShareRuntime& runtime_;
  std::mutex mutex_;
  std::shared_ptr<Keeper> keeper_;
};

}  // namespace torch_pool
